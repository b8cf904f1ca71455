{{- /*
A release that was first installed from chart 0.1.0 has these Secrets in its manifest. Helm would
delete them if they left it, so they stay, as they are.
*/}}
{{- range $suffix := list "" "-etcd-client" "-etcd-member" }}
{{- $name := print (include "kvhome.name" $) $suffix }}
{{- $live := lookup "v1" "Secret" $.Release.Namespace $name }}
{{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) $.Release.Name }}
---
apiVersion: v1
kind: Secret
type: {{ $live.type }}
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" (list $ (empty $suffix | ternary "router" "etcd")) | nindent 4 }}
  {{- if and $.Values.etcd.endpoints (empty $suffix) }}
  annotations:
    # An outside etcd outlives the release, and goes on asking for this secret.
    helm.sh/resource-policy: keep
  {{- end }}
data: {{- toYaml $live.data | nindent 2 }}
{{- end }}
{{- end }}
