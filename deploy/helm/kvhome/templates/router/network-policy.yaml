{{- if or .Values.access.peers .Values.inferencePool.enabled }}
{{- $pool := .Values.inferencePool }}
{{- $routers := include "kvhome.peer" (list . "router") | fromJson }}
{{- $clients := append (.Values.access.peers | default $pool.otherPeers) $routers }}
{{- if .Values.loadtest.enabled }}
{{- $clients = include "kvhome.peer" (list . "loadtest") | fromJson | append $clients }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvhome.name" . }}
  labels: {{- include "kvhome.labels" (list . "router") | nindent 4 }}
spec:
  podSelector: {{ toJson $routers.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $clients }}
      ports: [{port: http}, {port: grpc}]
    {{- if $pool.enabled }}
    - from: {{ $pool.gatewayPeers | toJson }}
      ports: [{port: picker}]
    - from: {{ append $pool.otherPeers $routers | toJson }}
      ports: [{port: admin}]
    {{- else }}
    # It asks for the admin token.
    - ports: [{port: admin}]
    {{- end }}
{{- end }}
