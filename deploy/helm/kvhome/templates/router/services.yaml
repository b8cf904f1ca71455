{{- $name := include "kvhome.name" . }}
{{- $router := list . "router" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" $router | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kvhome.selector" $router | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Apart from the traffic, so that a load balancer in front of that does not expose it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-admin
  labels: {{- include "kvhome.labels" (list . "admin") | nindent 4 }}
spec:
  selector: {{- include "kvhome.selector" $router | nindent 4 }}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
