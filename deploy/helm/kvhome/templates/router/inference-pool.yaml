{{- if .Values.inferencePool.enabled }}
{{- $name := include "kvhome.name" . }}
{{- if ne (include "kvhome.engineNamespace" .) .Release.Namespace }}
{{- fail "an InferencePool selects only pods of its own namespace: install the chart beside the engines" }}
{{- end }}
{{- if not .Values.inferencePool.gatewayPeers }}
{{- fail "inferencePool.gatewayPeers must select the gateway's pods" }}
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
