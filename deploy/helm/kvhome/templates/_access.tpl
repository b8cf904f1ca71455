{{/* Takes (list $ SETTING). Empty unless `settings` or `router.env` gives that setting. */}}
{{- define "kvhome.isSet" -}}
{{- $values := (first .).Values -}}
{{- $underscored := replace "-" "_" (last .) -}}
{{- if or (get $values.settings (last .)) (get $values.settings $underscored) }}true{{ end -}}
{{- range $values.router.env -}}
{{- if eq .name (print "KVHOME_" (upper $underscored)) }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/* Who is served: "anyone", whom a "gateway" names, "tenants" with keys, or a "generated" key. */}}
{{- define "kvhome.access" -}}
{{- $gateway := include "kvhome.isSet" (list . "tenant-header") -}}
{{- $tenants := or .Values.tenantsSecret (include "kvhome.isSet" (list . "tenants")) -}}
{{- if and .Values.access.anonymous (or $gateway $tenants) -}}
{{- fail "access.anonymous serves everyone alike: set it or give tenants, not both" -}}
{{- else if and $gateway (not .Values.access.peers) -}}
{{- fail "routers believe settings.tenant-header from whoever reaches them: access.peers must select the gateway" -}}
{{- else if .Values.access.anonymous -}}
anyone
{{- else if $gateway -}}
gateway
{{- else if $tenants -}}
tenants
{{- else -}}
generated
{{- end -}}
{{- end -}}

{{/* Empty unless the clients' key is generated. */}}
{{- define "kvhome.apiKeySecret" -}}
{{- if eq (include "kvhome.access" .) "generated" }}{{ include "kvhome.name" . }}-api-key{{ end -}}
{{- end -}}

{{/* Empty unless the engines' key is generated. Routers send it only in place of a client's key. */}}
{{- define "kvhome.engineKeySecret" -}}
{{- $hasKeys := has (include "kvhome.access" .) (list "generated" "tenants") -}}
{{- $hasOwn := include "kvhome.isSet" (list . "engine-key") -}}
{{- if or .Values.engines.generateKey (and .Values.simulated.enabled $hasKeys (not $hasOwn)) -}}
{{ include "kvhome.name" . }}-engine-key
{{- end -}}
{{- end -}}

{{/* Takes (list SECRET NAME), and gives that variable from that Secret. */}}
{{- define "kvhome.secretVariable" -}}
- name: {{ last . }}
  valueFrom: {secretKeyRef: {name: {{ first . }}, key: {{ last . }}}}
{{- end -}}

{{/* Takes (list $ COMPONENT), and gives a NetworkPolicy's peer for those pods. */}}
{{- define "kvhome.peer" -}}
{{- include "kvhome.selector" . | fromYaml | dict "matchLabels" | dict "podSelector" | toJson -}}
{{- end -}}
