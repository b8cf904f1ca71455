{{- if .Values.inferencePool.enabled }}
{{- $name := include "kvhome.name" . }}
{{- $routers := include "kvhome.selector" (list . "router") | fromYaml | dict "matchLabels" }}
{{- if ne (include "kvhome.engineNamespace" .) .Release.Namespace }}
{{- fail "an InferencePool selects only pods of its own namespace: install the chart beside the engines" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-picker
  labels: {{- include "kvhome.labels" (list . "picker") | nindent 4 }}
spec:
  selector: {{- include "kvhome.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: picker, port: 9002, targetPort: picker, appProtocol: http2}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-picker
  labels: {{- include "kvhome.labels" (list . "picker") | nindent 4 }}
spec:
  podSelector: {{ toJson $routers }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ .Values.inferencePool.gatewayPeers | default nil | required "inferencePool.gatewayPeers must select the gateway's pods" | toJson }}
      ports: [{port: picker}]
    - from: {{ dict "podSelector" $routers | append .Values.inferencePool.otherPeers | toJson }}
      ports: [{port: http}, {port: grpc}, {port: admin}]
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" (list . "picker") | nindent 4 }}
spec:
  {{- if .Values.simulated.enabled }}
  selector:
    matchLabels: {{- include "kvhome.selector" (list . "simulated") | nindent 6 }}
  targetPorts: [{number: 8000}]
  {{- else }}
  selector:
    matchLabels: {{ .Values.inferencePool.matchLabels | default nil | required "inferencePool.matchLabels must select the engines' pods" | toJson }}
  targetPorts: [{number: {{ .Values.inferencePool.targetPort }}}]
  {{- end }}
  endpointPickerRef:
    name: {{ $name }}-picker
    port: {number: 9002}
    failureMode: FailClose
{{- end }}
