{{- if and .Values.etcd.enabled (not .Values.etcd.endpoints) }}
{{- $name := print (include "kvhome.name" .) "-etcd" }}
{{- $etcd := list . "etcd" }}
{{- $host := printf "$(POD_NAME).%s.%s.svc" $name .Release.Namespace }}
{{- $peers := list }}
{{- range include "kvhome.etcdHosts" . | splitList " " }}
{{- $peers = append $peers (printf "%s=https://%s:2380" (splitList "." . | first) .) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" $etcd | nindent 4 }}
spec:
  clusterIP: None
  # No member is ready until the members have found each other.
  publishNotReadyAddresses: true
  selector: {{- include "kvhome.selector" $etcd | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
# It leaves out the health port, which asks for no certificate. The kubelet's probes always get in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" $etcd | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvhome.selector" $etcd | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Worker agents may be anywhere, and each shows a certificate.
    - ports: [{port: client}]
    - from: [{{ include "kvhome.peer" $etcd }}]
      ports: [{port: peer}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "kvhome.labels" $etcd | nindent 4 }}
spec:
  serviceName: {{ $name }}
  replicas: 3
  podManagementPolicy: Parallel
  # The data is of no use without the release's secret, and would refuse the next one.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector:
    matchLabels: {{- include "kvhome.selector" $etcd | nindent 6 }}
  template:
    metadata:
      # Without the version, so that upgrading kvhome does not restart etcd.
      labels: {{- include "kvhome.selector" $etcd | nindent 8 }}
    spec:
      {{- include "kvhome.pod" . | nindent 6 }}
      {{- include "kvhome.scheduling" $etcd | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: etcd
          image: {{ printf "%s:%s" .Values.etcd.image.repository .Values.etcd.image.tag | quote }}
          imagePullPolicy: {{ .Values.etcd.image.pullPolicy }}
          {{- include "kvhome.container" . | nindent 10 }}
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --initial-cluster={{ join "," $peers }}
            - --initial-cluster-token={{ $name }}.{{ .Release.Namespace }}
            - --initial-advertise-peer-urls=https://{{ $host }}:2380
            - --advertise-client-urls=https://{{ $host }}:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-client-urls=https://0.0.0.0:2379
            # Only /health and /metrics.
            - --listen-metrics-urls=http://0.0.0.0:2381
            # Or the JSON gateway would be a second way in.
            - --enable-grpc-gateway=false
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/run/kvhome/etcd/ca.crt
            - --{{ . }}cert-file=/run/kvhome/etcd/tls.crt
            - --{{ . }}key-file=/run/kvhome/etcd/tls.key
            {{- end }}
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention=5m
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: health, containerPort: 2381}
          # There is no liveness probe, since restarting a member does not bring a quorum back.
          readinessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.etcd.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            - {name: tls, mountPath: /run/kvhome/etcd, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ .Values.etcd.memberSecret | default (print $name "-member") | quote }}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.etcd.storage.size }}}
---
{{ include "kvhome.disruptionBudget" $etcd }}
{{- end }}
