{{- /* An authority signs two certificates and its key is thrown away, so there can be no third. */}}
{{- $etcd := .Values.etcd }}
{{- if and (not $etcd.endpoints) (ne (empty $etcd.clientSecret) (empty $etcd.memberSecret)) }}
{{- fail "etcd.clientSecret and etcd.memberSecret go together, unless etcd.endpoints is set" }}
{{- end }}
{{- if and $etcd.enabled (not (or $etcd.endpoints $etcd.memberSecret)) }}
{{- $name := print (include "kvhome.name" .) "-etcd" }}
{{- $data := dict }}
{{- range list "client" "member" }}
{{- $_ := set $data . (lookup "v1" "Secret" $.Release.Namespace (print $name "-" .)).data }}
{{- end }}
{{- if not (and $data.client $data.member) }}
{{- $days := 3650 }}
{{- $authority := genCAWithKey $name $days (genPrivateKey "ecdsa") }}
{{- range $role, $hosts := dict "client" list "member" (include "kvhome.etcdHosts" . | splitList " " | toJson | fromJsonArray) }}
{{- $pair := genSignedCertWithKey (print "kvhome-" $role) nil $hosts $days $authority (genPrivateKey "ecdsa") }}
{{- $_ := set $data $role (dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key)) }}
{{- end }}
{{- end }}
{{- range $role, $files := $data }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "kvhome.labels" (list $ "etcd") | nindent 4 }}
data: {{- toYaml $files | nindent 2 }}
{{- end }}
{{- end }}
