{{- /*
Stopping a service leaves its CDI specs, slices and pinned CPUs in place, so that a restart disturbs
no pod. This hook has each node undo them before `helm uninstall` deletes anything. Its account
exists only while it runs.
*/}}
{{- define "bayplan.uninstallHook" -}}
name: bayplan-uninstall
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}
{{- /* Any of their images can run the hook. The last that is enabled does. */}}
{{- $service := "" }}
{{- $own := dict }}
{{- range list "device-plugin" "orm" "dra-driver" }}
  {{- $values := get $.Values (camelcase . | untitle) }}
  {{- if $values.enabled }}{{ $service = . }}{{ $own = $values }}{{ end }}
{{- end }}
{{- if $service }}
{{- $namespace := quote .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "bayplan.uninstallHook" 0 | nindent 2 }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "bayplan.uninstallHook" 0 | nindent 2 }}
  namespace: {{ $namespace }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [bayplan-device-plugin, bayplan-dra-driver, bayplan-orm]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "bayplan.uninstallHook" 0 | nindent 2 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, delete]}
{{- range list "Role" "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  {{- include "bayplan.uninstallHook" 1 | nindent 2 }}
  {{- if eq . "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: bayplan-uninstall}
subjects:
  - {kind: ServiceAccount, name: bayplan-uninstall, namespace: {{ $namespace }}}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "bayplan.uninstallHook" 2 | nindent 2 }}
  namespace: {{ $namespace }}
  labels: {app.kubernetes.io/name: bayplan-uninstall}
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations: {bayplan.dev/starts-without-orm: "true"}
    spec:
      serviceAccountName: bayplan-uninstall
      restartPolicy: Never
      nodeSelector: {kubernetes.io/os: linux}
      {{- with $own.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- if ne .Values.distribution "openshift" }}
        runAsUser: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: {{ include "bayplan.image" (dict "root" $ "name" (print "bayplan-" $service) "own" $own) | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          command: [/opt/bayplan/bin/python, -m, bayplan.common.uninstall]
          args:
            - {{ print "--patch=" (.Files.Get "cleanup.yaml" | fromYamlArray | toJson) | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
{{- end }}
