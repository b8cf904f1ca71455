apiVersion: v2
name: kvhome
description: A cache-affinity router for LLM fleets
version: 0.3.0
appVersion: 0.3.0
# The preStop hooks sleep without a shell, which Kubernetes allows by default from 1.30.
kubeVersion: ">=1.30.0-0"
