{{- with .Values.engineAutoscaling }}
{{- if .enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "kvhome.name" $ }}-engines
  labels: {{- include "kvhome.labels" (list $ "engine-autoscaler") | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ required "engineAutoscaling.deployment names the engines' Deployment" .deployment | quote }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A node that goes takes its cache with it, so they go late and one at a time.
        scaleDown:
          stabilizationWindowSeconds: 1800
          policies: [{type: Pods, value: 1, periodSeconds: 600}]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "engineAutoscaling.prometheus is the URL of your Prometheus" .prometheus | quote }}
        query: {{ printf "max(avg_over_time(kvhome_nodes_needed{namespace=%q, model=%q}[5m]))" $.Release.Namespace (required "engineAutoscaling.model names the model that they serve" .model) | quote }}
        threshold: {{ .ranksPerPod | quote }}
        # With no router to ask, keep the fleet as it is.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
