{{- if .Values.loadtest.enabled }}
{{- $name := include "kvhome.name" . }}
{{- $url := printf "%s://%s.%s.svc:8080" (.Values.tlsSecret | empty | ternary "http" "https") $name .Release.Namespace }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so each revision has its own.
  name: {{ $name }}-loadtest-{{ .Release.Revision }}
  labels: {{- include "kvhome.labels" (list . "loadtest") | nindent 4 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "kvhome.labels" (list . "loadtest") | nindent 8 }}
    spec:
      {{- include "kvhome.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: loadtest
          {{- include "kvhome.image" . | nindent 10 }}
          {{- include "kvhome.container" . | nindent 10 }}
          # On a first install the routers and engines start at the same time as this does.
          command:
            - sh
            - -c
            - |
              python -c "$WAIT_FOR_A_MODEL" {{ $url }} && exec kvhome loadtest "$@"
            - sh
          args:
            - --url={{ $url }}
            {{- range .Values.loadtest.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: WAIT_FOR_A_MODEL
              value: |
                import json, os, sys, time, urllib.request as http
                key = os.environ.get("KVHOME_API_KEY")
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                ask = http.Request(sys.argv[1] + "/v1/models", headers=headers)
                for _ in range(900):
                    try:
                        if json.load(http.urlopen(ask, timeout=5))["data"]:
                            sys.exit()
                        fault = "it lists no model"
                    except OSError as error:
                        fault = error
                    time.sleep(1)
                sys.exit(f"gave up on {sys.argv[1]}: {fault}")
            {{- with include "kvhome.apiKeySecret" . }}
            {{- include "kvhome.secretVariable" (list . "KVHOME_API_KEY") | nindent 12 }}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: SSL_CERT_FILE, value: /run/kvhome/tls/ca.crt}
            {{- end }}
            {{- with .Values.loadtest.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          {{- with .Values.tlsSecret }}
          volumeMounts:
            - {name: tls, mountPath: /run/kvhome/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ quote . }}, optional: true, items: [{key: ca.crt, path: ca.crt}]}
          {{- end }}
{{- end }}
