{{- $name := include "kvhome.name" . }}
{{- $labels := include "kvhome.labels" (list . "router") }}
{{- $discovers := include "kvhome.engineService" . | empty | not }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
automountServiceAccountToken: {{ $discovers }}
{{- if $discovers }}
{{- /* Releases of one name in two namespaces may both read a third. */}}
{{- $role := print $name "." .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ include "kvhome.engineNamespace" . | quote }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # For their kvhome.io labels.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ include "kvhome.engineNamespace" . | quote }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
