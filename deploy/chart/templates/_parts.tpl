{{/* The names of the parts that the values choose, in the order of an overlay. */}}
{{- define "bayplan.parts" }}
- common
{{ if .devicePlugin.enabled }}- device-plugin{{ end }}
{{ if .draDriver.enabled }}- dra-driver{{ end }}
{{ if .orm.enabled }}- orm{{ end }}
{{ if .podresources.enabled }}- podresources{{ end }}
{{ if .informer.enabled }}- informer{{ end }}
{{ if or .redis.enabled .redis.external.informerUrl }}- redis-client{{ end }}
{{ if .redis.enabled }}- redis{{ end }}
{{ if .jaeger.enabled }}- jaeger{{ end }}
{{ if or .monitoring.enabled .monitoring.podMonitor .monitoring.prometheusRule }}- monitoring{{ end }}
{{ if .informer.autoscaling }}- informer-hpa{{ end }}
{{ if .informer.crds }}- crds{{ end }}
{{ if not .actAsNode }}- before-1.36{{ end }}
{{ if .gpu }}- gpu{{ end }}
{{ if .network }}- network{{ end }}
{{ if .openDevices }}- open-devices{{ end }}
{{ with .distribution }}- {{ . }}{{ end }}
{{ if ne (clean .kubeletDir) "/var/lib/kubelet" }}- k0s{{ end }}
{{- end }}

{{/* A part as JSON, moved to the release's namespace and kubelet's folder. */}}
{{- define "bayplan.part" }}
  {{- .root.Files.Get (printf "generated/%s.yaml" .name) | fromYaml | toJson
    | replace "bayplan-system" .root.Release.Namespace
    | replace "/var/lib/k0s/kubelet" (clean .root.Values.kubeletDir) }}
{{- end }}

{{/* Adds a part's objects to `objects`, and makes its edits to whichever objects are there. */}}
{{- define "bayplan.addPart" }}
  {{- $part := include "bayplan.part" . | fromJson }}
  {{- range $key, $object := $part.objects }}
    {{- $_ := set $.objects $key $object }}
  {{- end }}
  {{- range $key, $edits := $part.edits }}
    {{- with $object := get $.objects $key }}
      {{- range $edits }}
        {{- include "bayplan.edit" (dict "object" $object "edit" .) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Changes one key of the map at a path. On a path, `containers` is the pod's one container. */}}
{{- define "bayplan.edit" }}
  {{- $map := .object }}
  {{- range .edit.at }}
    {{- $map = get $map . }}
    {{- if eq . "containers" }}{{ $map = first $map }}{{ end }}
  {{- end }}
  {{- if hasKey .edit "add" }}
    {{- $items := get $map .edit.key | default list }}
    {{- range .edit.remove }}{{ $items = without $items . }}{{ end }}
    {{- $_ := set $map .edit.key (concat $items .edit.add) }}
  {{- else if hasKey .edit "value" }}
    {{- $_ := set $map .edit.key .edit.value }}
  {{- else }}
    {{- $_ := unset $map .edit.key }}
  {{- end }}
{{- end }}
