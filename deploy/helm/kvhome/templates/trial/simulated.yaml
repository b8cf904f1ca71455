{{- if .Values.simulated.enabled }}
{{- $name := include "kvhome.engineService" . }}
{{- $simulated := list . "simulated" }}
{{- $drainSeconds := .Values.simulated.drainSeconds | default (.Values.simulated.poolClaim | empty | ternary 40 20) }}
{{- $keySecret := include "kvhome.engineKeySecret" . }}
{{- $replicasByRole := dict "both" .Values.simulated.replicas }}
{{- with .Values.simulated.prefillReplicas }}
{{- $replicasByRole = dict "prefill" . "decode" $.Values.simulated.replicas }}
{{- if or (not $.Values.simulated.poolClaim) (ne ($.Values.settings.handoff | default "pool") "pool") }}
{{- fail "simulated.prefillReplicas hand off through a pool: set simulated.poolClaim, and no other settings.handoff" }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" $simulated | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "kvhome.selector" $simulated | nindent 4 }}
  ports:
    - {name: http, port: 8000}
---
{{- $callers := include "kvhome.peer" (list . "router") | fromJson | list }}
{{- if .Values.inferencePool.enabled }}
{{- $callers = concat $callers .Values.inferencePool.gatewayPeers }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" $simulated | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvhome.selector" $simulated | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $callers }}
      ports: [{port: http}]
{{- range $role, $replicas := $replicasByRole }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ eq $role "prefill" | ternary (print (include "kvhome.name" $) "-prefill") $name }}
  labels: {{- include "kvhome.labels" $simulated | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kvhome.selector" $simulated | nindent 6 }}
      {{- if eq $role "prefill" }}
      kvhome.io/role: prefill
      {{- end }}
  template:
    metadata:
      labels: {{- include "kvhome.labels" $simulated | nindent 8 }}
        {{- if ne $role "both" }}
        kvhome.io/role: {{ $role }}
        {{- end }}
    spec:
      {{- include "kvhome.pod" $ | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $drainSeconds 10 }}
      containers:
        - name: engine
          {{- include "kvhome.image" $ | nindent 10 }}
          {{- include "kvhome.container" $ | nindent 10 }}
          command: [kvhome, sim-engine]
          args:
            - --listen=0.0.0.0:8000
            {{- if $keySecret }}
            - --api-key=$(KVHOME_ENGINE_KEY)
            {{- end }}
            {{- if $.Values.simulated.poolClaim }}
            - --pool-dir=/var/lib/pool
            {{- end }}
            {{- range $.Values.simulated.args }}
            - {{ quote . }}
            {{- end }}
          {{- with $keySecret }}
          env: {{- include "kvhome.secretVariable" (list . "KVHOME_ENGINE_KEY") | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: {{ $drainSeconds }}}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          {{- with $.Values.simulated.poolClaim }}
          volumeMounts:
            - {name: pool, mountPath: /var/lib/pool}
      volumes:
        - {name: pool, persistentVolumeClaim: {claimName: {{ quote . }}}}
          {{- end }}
{{- end }}
{{- end }}
