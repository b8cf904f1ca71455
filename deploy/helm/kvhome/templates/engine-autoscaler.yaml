{{- with .Values.engineAutoscaling }}
{{- if .enabled }}
{{- $model := required "engineAutoscaling.model names the model that they serve" .model }}
{{- $needed := printf "max(avg_over_time(kvhome_nodes_needed{namespace=%q, model=%q}[5m]))" $.Release.Namespace $model }}
{{- $scalers := dict "engines" (dict "of" . "query" $needed "threshold" .ranksPerPod) }}
{{- if .prefill.deployment }}
{{- if not (include "kvhome.handoff" $) }}
{{- fail "engineAutoscaling.prefill needs settings.handoff, without which no prefill node is used" }}
{{- end }}
{{- /* A node is named for its pod and its rank, and a pod for its Deployment. */}}
{{- $nodes := printf "%s-[a-z0-9]+-[a-z0-9]+(@[0-9]+)?" (regexQuoteMeta .prefill.deployment) }}
{{- $queued := printf "sum(max by (node) (avg_over_time(kvhome_node_backlog_seconds{namespace=%q, node=~%q}[5m])))" $.Release.Namespace $nodes }}
{{- $_ := set $scalers "prefill" (dict "of" .prefill "query" $queued "threshold" (mulf .ranksPerPod .prefill.backlogSeconds)) }}
{{- end }}
{{- range $suffix, $scaler := $scalers }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "kvhome.name" $ }}-{{ $suffix }}
  labels: {{- include "kvhome.labels" (list $ "engine-autoscaler") | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ required "engineAutoscaling.deployment names the engines' Deployment" .of.deployment | quote }}
  minReplicaCount: {{ .of.minReplicas }}
  maxReplicaCount: {{ .of.maxReplicas }}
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
        serverAddress: {{ required "engineAutoscaling.prometheus is the URL of your Prometheus" $.Values.engineAutoscaling.prometheus | quote }}
        query: {{ quote .query }}
        threshold: {{ quote .threshold }}
        # With no router to ask, keep the fleet as it is.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- end }}
