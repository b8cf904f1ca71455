{{/* Takes (list $ NAME SECRETS), where SECRETS has the name of each kind that is wanted. */}}
{{- define "kvhome.secretsPod" -}}
{{- $chart := first . -}}
{{- $name := index . 1 -}}
metadata:
  labels: {{- include "kvhome.labels" (list $chart "secrets") | nindent 4 }}
spec:
  {{- include "kvhome.pod" $chart | nindent 2 }}
  nodeSelector: {{ toJson $chart.Values.router.nodeSelector }}
  tolerations: {{ toJson $chart.Values.router.tolerations }}
  serviceAccountName: {{ $name }}
  restartPolicy: Never
  containers:
    - name: secrets
      {{- include "kvhome.image" $chart | nindent 6 }}
      {{- include "kvhome.container" $chart | nindent 6 }}
      command: [python, /run/kvhome/script/create_secrets.py]
      args:
        - --owner={{ $name }}
        - --etcd-hosts={{ include "kvhome.etcdHosts" $chart }}
        {{- range $kind, $secret := last . }}
        - --{{ $kind }}={{ $secret }}
        {{- end }}
      env:
        - {name: TMPDIR, value: /run/kvhome/scratch}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 128Mi}
      volumeMounts:
        - {name: script, mountPath: /run/kvhome/script, readOnly: true}
        - {name: scratch, mountPath: /run/kvhome/scratch}
  volumes:
    - {name: script, configMap: {name: {{ $name }}}}
    # In memory, so that no private key reaches a disk.
    - {name: scratch, emptyDir: {medium: Memory}}
{{- end -}}
