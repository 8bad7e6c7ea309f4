{{/* The reference of one of bayplan's images, from its `name` and its service's `own` values. */}}
{{- define "bayplan.image" }}
  {{- $image := .root.Values.image }}
  {{- $tag := $image.tag | default .root.Chart.AppVersion }}
  {{- .own.image | default (printf "%s/%s:%s" (trimSuffix "/" $image.registry) .name $tag) }}
{{- end }}

{{/* Applies the values to a DaemonSet, a Deployment or a Job. */}}
{{- define "bayplan.adjustWorkload" }}
  {{- $values := .root.Values }}
  {{- $template := .workload.spec.template }}
  {{- $pod := $template.spec }}
  {{- $container := first $pod.containers }}
  {{- $key := trimPrefix "bayplan-" .workload.metadata.name | camelcase | untitle }}
  {{- $own := get $values $key }}
  {{- if eq .workload.kind "Job" }}
    {{- /* Both Jobs run the informer's image, and go where the pods that they serve go. */}}
    {{- $own = pick (get $values (regexFind "^[a-z]+" $key)) "nodeSelector" "affinity" "tolerations" }}
    {{- $_ := set $own "image" $values.informer.image }}
  {{- end }}

  {{- if hasPrefix "bayplan-" $container.image }}
    {{- $_ := set $container "image" (include "bayplan.image" (dict "root" .root "name" $container.image "own" $own)) }}
    {{- if and $values.tracing.endpoint (ne .workload.kind "Job") }}
      {{- $variable := dict "name" "OTEL_EXPORTER_OTLP_ENDPOINT" "value" $values.tracing.endpoint }}
      {{- $_ := set $container "env" (append $container.env $variable) }}
    {{- end }}
  {{- else if $own.image }}
    {{- $_ := set $container "image" $own.image }}
  {{- end }}
  {{- with $values.image.pullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end }}
  {{- range $pod.initContainers }}{{ $_ := mergeOverwrite . (pick $container "image" "imagePullPolicy") }}{{ end }}
  {{- range $values.image.pullSecrets }}
    {{- $_ := set $pod "imagePullSecrets" (append ($pod.imagePullSecrets | default list) (dict "name" .)) }}
  {{- end }}

  {{- if not (kindIs "invalid" $own.replicas) }}{{ $_ := set .workload.spec "replicas" $own.replicas }}{{ end }}
  {{- $_ := mergeOverwrite $pod (pick $own "nodeSelector" "affinity") }}
  {{- if hasKey $own "tolerations" }}{{ $_ := set $pod "tolerations" $own.tolerations }}{{ end }}
  {{- $_ := mergeOverwrite $container (pick $own "resources") }}
  {{- $_ := merge $template.metadata.labels ($own.podLabels | default dict) }}
  {{- $_ := mergeOverwrite $template.metadata.annotations ($own.podAnnotations | default dict) }}
  {{- range $variable := $own.extraEnv }}
    {{- $others := list }}
    {{- range $container.env }}{{ if ne .name $variable.name }}{{ $others = append $others . }}{{ end }}{{ end }}
    {{- $_ := set $container "env" (append $others $variable) }}
  {{- end }}
  {{- with $own.extraArgs }}{{ $_ := set $container "args" (concat $container.args .) }}{{ end }}
  {{- with $own.extraVolumes }}{{ $_ := set $pod "volumes" (concat $pod.volumes .) }}{{ end }}
  {{- with $own.extraVolumeMounts }}{{ $_ := set $container "volumeMounts" (concat $container.volumeMounts .) }}{{ end }}

  {{- /* These are read only at the start, so a change must replace the pods that use them. */}}
  {{- range list "bayplan-redis" "bayplan-redis-server" "bayplan-jaeger" }}
    {{- if contains (printf `"name":"%s"` .) (toJson $pod) }}
      {{- $sum := (get $.objects (printf "ConfigMap/%s" .)).data | toJson | sha256sum }}
      {{- $_ := set $template.metadata.annotations (printf "checksum/%s" .) $sum }}
    {{- end }}
  {{- end }}
  {{- /* A Job cannot be changed, so a different one gets a different name. */}}
  {{- if eq .workload.kind "Job" }}
    {{- $sum := toJson .workload.spec | sha256sum | trunc 10 }}
    {{- $_ := set .workload.metadata "name" (printf "%s-%s" .workload.metadata.name $sum) }}
  {{- end }}
{{- end }}
