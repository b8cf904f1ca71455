# vLLM with prefill split from decode, over NIXL. One Service selects the pods of both roles.
# It goes in the namespace of a Helm release named kvhome.
# Change the model, the sizes and the image, and give the pods your cluster's RDMA devices.
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000}
---
# vLLM's key guards only some of its routes, so nothing but the routers may reach it.
# Add your Prometheus and your gateway, if they call the engines.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vllm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: kvhome
              app.kubernetes.io/instance: kvhome
              app.kubernetes.io/component: router
      ports: [{port: http}]
    # NIXL's side channel and its transfers, which ask for no key.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: vllm}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vllm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill
spec:
  replicas: 1
  strategy:
    # This needs a spare GPU. With none, swap the two numbers.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: vllm, kvhome.io/role: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm, kvhome.io/role: prefill}
    spec:
      automountServiceAccountToken: false
      # Or the Service would set VLLM_PORT.
      enableServiceLinks: false
      # The preStop hook, and time for vLLM to stop.
      terminationGracePeriodSeconds: 150
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --long-prefill-token-threshold=2048
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: kvhome-engine-key, key: KVHOME_ENGINE_KEY}}
            # Where other engines call this one, to set up a transfer.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # The longest prefill, and the 30 s for which its blocks are held for a decode engine.
            preStop:
              sleep: {seconds: 120}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 40Gi}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-decode
spec:
  replicas: 2
  strategy:
    # This needs a spare GPU. With none, swap the two numbers.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: vllm, kvhome.io/role: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm, kvhome.io/role: decode}
    spec:
      automountServiceAccountToken: false
      # Or the Service would set VLLM_PORT.
      enableServiceLinks: false
      # The preStop hook, and time for vLLM to stop.
      terminationGracePeriodSeconds: 170
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --long-prefill-token-threshold=2048
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: kvhome-engine-key, key: KVHOME_ENGINE_KEY}}
            # Where other engines call this one, to set up a transfer.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # The 20 s for which a drain serves live sessions, and then the longest reply.
            preStop:
              sleep: {seconds: 140}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 40Gi}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
