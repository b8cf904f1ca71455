{{- $name := include "kvhome.name" . }}
{{- $labels := include "kvhome.labels" (list . "monitoring") | fromYaml | merge (deepCopy .Values.monitoring.labels) }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvhome.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      interval: 15s
      authorization:
        credentials: {name: {{ include "kvhome.secret" . | quote }}, key: KVHOME_ADMIN_TOKEN}
      # `node` is the engine, even where Prometheus adds the name of the machine.
      honorLabels: true
      {{- if .Values.tlsSecret }}
      scheme: https
      tlsConfig: {{ toJson .Values.monitoring.tlsConfig }}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  kvhome.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
