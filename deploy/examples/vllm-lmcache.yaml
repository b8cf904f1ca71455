# vLLM with LMCache and the worker agent, in the namespace of a Helm release named kvhome.
# Change the model, the sizes, the storage class and the two images.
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
# The pool that all engines share. LMCache has faster backends than a file system.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kv-pool
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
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
      ports: [{port: http}, {port: agent}]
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
  name: vllm
spec:
  replicas: 2
  strategy:
    # This needs a spare GPU. With none, swap the two numbers.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
    spec:
      automountServiceAccountToken: false
      # Or the Services would set VLLM_PORT and KVHOME_* variables.
      enableServiceLinks: false
      # The agent's --drain-seconds, and time for vLLM to stop.
      terminationGracePeriodSeconds: 660
      containers:
        # One container, since LMCache needs vLLM's own GPUs and shared memory.
        - name: engine
          image: lmcache/vllm-openai:v0.5.6
          command: [bash, -c]
          args:
            - |
              trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
              trap 'exit 0' TERM
              lmcache server --instance-id "$POD_NAME" \
                --host 127.0.0.1 --port 6555 --http-host 127.0.0.1 --http-port 8080 \
                --l1-size-gb 40 --eviction-policy LRU --chunk-size 256 \
                --l2-adapter '{"type": "fs", "base_path": "/var/lib/kv-pool"}' &
              until (: </dev/tcp/127.0.0.1/8080) 2>/dev/null; do kill -0 $! || exit 1; sleep 1; done
              vllm serve Qwen/Qwen3-8B --port 8000 --gpu-memory-utilization 0.85 \
                --enable-prefix-caching --enable-prompt-tokens-details --enable-scale-out \
                --long-prefill-token-threshold 2048 \
                --enable-auto-tool-choice --tool-call-parser hermes \
                --kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq",
                  "endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5558"}' \
                --kv-transfer-config '{"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both",
                  "kv_connector_extra_config":
                    {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": 6555}}' &
              # vLLM looks healthy without LMCache, but stalls. So if either ends, both do.
              wait -n
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: kvhome-engine-key, key: KVHOME_ENGINE_KEY}}
            # Every engine must hash a chunk alike.
            - {name: PYTHONHASHSEED, value: "0"}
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
            # The agent closes its port once the sessions have moved and the streams have ended.
            preStop:
              exec:
                command:
                  - bash
                  - -c
                  - while (exec 3</dev/tcp/127.0.0.1/50052) 2>/dev/null; do sleep 1; done
          resources:
            limits: {nvidia.com/gpu: 1, memory: 80Gi}
          volumeMounts:
            - {name: pool, mountPath: /var/lib/kv-pool}
            - {name: shared-memory, mountPath: /dev/shm}
        # Not a native sidecar: those are told to stop only after the engine has.
        - name: agent
          image: kvhome:0.3.0
          command: [kvhome, worker]
          args:
            - --name=$(POD_NAME)
            - --engine=http://127.0.0.1:8000
            - --advertise-url=http://$(POD_IP):8000
            - --listen=0.0.0.0:50052
            - --pool=lmcache
            - --pool-url=http://127.0.0.1:8080
            - --drain-seconds=600
            - --etcd-ca=/run/kvhome/etcd/ca.crt
            - --etcd-cert=/run/kvhome/etcd/tls.crt
            - --etcd-key=/run/kvhome/etcd/tls.key
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KVHOME_ETCD
              valueFrom: {configMapKeyRef: {name: kvhome, key: etcd}}
            - name: KVHOME_SECRET
              valueFrom: {secretKeyRef: {name: kvhome, key: KVHOME_SECRET}}
            - name: KVHOME_ENGINE_KEY
              valueFrom: {secretKeyRef: {name: kvhome-engine-key, key: KVHOME_ENGINE_KEY}}
          ports:
            - {name: agent, containerPort: 50052}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 200m, memory: 512Mi}
          volumeMounts:
            - {name: etcd, mountPath: /run/kvhome/etcd, readOnly: true}
      volumes:
        - {name: pool, persistentVolumeClaim: {claimName: kv-pool}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {name: etcd, secret: {secretName: kvhome-etcd-client}}
