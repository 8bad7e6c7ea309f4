{{- /*
Stopping a service leaves its CDI specs, slices and pinned CPUs in place, so that a restart disturbs
no pod. These hooks have each node undo them before Helm deletes the service.
*/}}
{{- $drivers := dict "dra-driver" "devices.bayplan.dev" "orm" "cpus.bayplan.dev" }}
{{- $all := list (print "--release=" .Release.Name) }}
{{- $off := list }}
{{- $due := false }}
{{- range list "device-plugin" "dra-driver" "orm" }}
  {{- $enabled := (get $.Values (camelcase . | untitle)).enabled }}
  {{- $all = append $all (print "--service=" .) }}
  {{- if not $enabled }}{{ $off = append $off (print "--service=" .) }}{{ end }}
  {{- /* An ordinary upgrade waits for no Job. To Argo CD, which cannot look, each sync is an install. */}}
  {{- if $.Release.IsInstall }}
    {{- $due = or $due (not $enabled) }}
  {{- else }}
    {{- $running := lookup "apps/v1" "DaemonSet" $.Release.Namespace (print "bayplan-" .) }}
    {{- $leaves := and $running (not $enabled) }}
    {{- $due = or $due $leaves (toJson $running | contains "--cleanup") }}
    {{- if and $leaves (hasKey $drivers .) }}
      {{- include "bayplan.checkClaims" (dict "root" $ "driver" (get $drivers .)) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $on := ternary "pre-upgrade,pre-rollback" "pre-rollback" (not (not $due)) }}
{{- include "bayplan.cleanUpHook" (dict "root" $ "name" "bayplan-turn-off" "on" $on "args" $off) }}
{{- if lt (len $off) 3 }}
  {{- include "bayplan.cleanUpHook" (dict "root" $ "name" "bayplan-uninstall" "on" "pre-delete" "args" $all) }}
{{- end }}

{{- /* As hooks they outlast the release, and no later release has to own them. */}}
{{- if .Values.draDriver.enabled }}
  {{- range .Files.Get "keep-watching.yaml" | splitList "\n---\n" }}
    {{- $object := fromYaml . }}
    {{- $annotations := dict "helm.sh/hook" "post-install,post-upgrade" "argocd.argoproj.io/sync-options" "Delete=false" }}
    {{- $_ := set $object.metadata "annotations" $annotations }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
