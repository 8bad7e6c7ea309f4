{{/* The metadata of one object of a `hook`. */}}
{{- define "bayplan.hookMetadata" -}}
name: {{ .hook.name }}
annotations:
  helm.sh/hook: {{ .hook.on }}
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{/* Refuses an upgrade that turns `driver` off under its holders, before Helm records a revision. */}}
{{- define "bayplan.checkClaims" }}
  {{- $held := list }}
  {{- if .root.Capabilities.APIVersions.Has "resource.k8s.io/v1" }}
    {{- range $claim := (lookup "resource.k8s.io/v1" "ResourceClaim" "" "").items }}
      {{- range dig "status" "allocation" "devices" "results" list $claim }}
        {{- if eq .driver $.driver }}
          {{- $held = append $held (printf "%s/%s" $claim.metadata.namespace $claim.metadata.name) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if $held }}
    {{- fail (printf "Without the driver %s, the pods that hold these claims could never end. Delete them first: %s" .driver (uniq $held | join ", ")) }}
  {{- end }}
{{- end }}

{{/*
A hook, named `name`, that runs bayplan.dra.uninstall with `args` on the events `on`.
Its account exists only while it runs.
*/}}
{{- define "bayplan.cleanUpHook" }}
{{- $root := .root }}
{{- $namespace := quote $root.Release.Namespace }}
{{- /* Any service's image can run it. The last that is enabled does. */}}
{{- $service := "device-plugin" }}
{{- $own := $root.Values.devicePlugin }}
{{- range list "informer" "podresources" "device-plugin" "orm" "dra-driver" }}
  {{- $values := get $root.Values (camelcase . | untitle) }}
  {{- if $values.enabled }}{{ $service = . }}{{ $own = $values }}{{ end }}
{{- end }}
{{- $first := include "bayplan.hookMetadata" (dict "hook" . "weight" 0) }}
{{- $second := include "bayplan.hookMetadata" (dict "hook" . "weight" 1) }}
{{- /*
Argo CD 3.3 never finishes a pre-delete hook that is cluster-scoped, so there the ClusterRole and its
binding are ordinary objects. They give nobody anything until the account is made.
*/}}
{{- $lasting := eq .on "pre-delete" }}
{{- $clusterRole := ternary "bayplan-uninstaller" .name $lasting }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $first | nindent 2 }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $first | nindent 2 }}
  namespace: {{ $namespace }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [bayplan-device-plugin, bayplan-dra-driver, bayplan-orm]
    verbs: [get, patch, delete]
  {{- if $lasting }}
  # Helm's record of the release, whose name has a revision that is not known here.
  - {apiGroups: [""], resources: [secrets], verbs: [list, patch]}
  - {apiGroups: [batch], resources: [jobs], resourceNames: [bayplan-turn-off], verbs: [delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $second | nindent 2 }}
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- ternary (print "name: " $clusterRole) $first $lasting | nindent 2 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- ternary (print "name: " $clusterRole) $second $lasting | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterRole }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ $namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "bayplan.hookMetadata" (dict "hook" . "weight" 2) | nindent 2 }}
  namespace: {{ $namespace }}
  labels: {app.kubernetes.io/name: {{ .name }}}
spec:
  backoffLimit: 0
  # One that fails stays a day for its log, which says why.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      annotations: {bayplan.dev/starts-without-orm: "true"}
    spec:
      serviceAccountName: {{ .name }}
      restartPolicy: Never
      nodeSelector: {kubernetes.io/os: linux}
      {{- with $own.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with $root.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- if ne $root.Values.distribution "openshift" }}
        runAsUser: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: {{ include "bayplan.image" (dict "root" $root "name" (print "bayplan-" $service) "own" $own) | quote }}
          {{- with $root.Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          command: [/opt/bayplan/bin/python, -m, bayplan.dra.uninstall]
          args:
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
            - {{ print "--patch=" ($root.Files.Get "cleanup.yaml" | fromYamlArray | toJson) | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
{{- end }}
