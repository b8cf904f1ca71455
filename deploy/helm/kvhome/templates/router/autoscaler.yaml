{{- if .Values.autoscaling.enabled }}
{{- if gt (int .Values.router.replicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "autoscaling.maxReplicas is below router.replicas, which is the least" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "kvhome.name" . }}
  labels: {{- include "kvhome.labels" (list . "router") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvhome.name" . }}}
  minReplicas: {{ .Values.router.replicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .Values.autoscaling.cpuPercent }}}
{{- end }}
