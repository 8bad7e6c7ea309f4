{{/* Refuses values that contradict each other. The schema checks each value alone. */}}
{{- define "bayplan.checkValues" }}
  {{- $own := .redis.external }}
  {{- if and .redis.enabled $own.informerUrl }}
    {{- fail "set redis.enabled or redis.external, not both" }}
  {{- else if and (or .redis.enabled $own.informerUrl) (not .informer.enabled) }}
    {{- fail "only the informer uses Redis; set informer.enabled too" }}
  {{- else if and .jaeger.enabled .tracing.endpoint }}
    {{- fail "set jaeger.enabled or tracing.endpoint, not both" }}
  {{- else if and .informer.autoscaling (not .informer.enabled) }}
    {{- fail "informer.autoscaling needs informer.enabled" }}
  {{- else if and .informer.autoscaling .informer.replicas }}
    {{- fail "set informer.autoscaling or informer.replicas, not both" }}
  {{- else if and (or .informer.autoscaling (gt (int .informer.replicas) 1)) (not (or .redis.enabled $own.informerUrl)) }}
    {{- fail "more than one informer replica needs redis.enabled or redis.external" }}
  {{- end }}
{{- end }}

{{/* Points the informer at a Redis of the user's own, and lets it reach what was named. */}}
{{- define "bayplan.setBackends" }}
  {{- $values := .root.Values }}
  {{- $own := $values.redis.external }}
  {{- if $own.informerUrl }}
    {{- $urls := dict "informer-url" $own.informerUrl }}
    {{- $_ := set (get .objects "ConfigMap/bayplan-redis") "data" $urls }}
  {{- end }}
  {{- $ports := list }}
  {{- range list $own.informerUrl $values.tracing.endpoint }}
    {{- range regexFindAll `:[0-9]+([,/?]|$)` . -1 }}
      {{- $ports = append $ports (dict "port" (regexFind "[0-9]+" . | atoi)) }}
    {{- end }}
  {{- end }}
  {{- with get .objects "NetworkPolicy/bayplan-informer" }}
    {{- if $ports }}
      {{- $_ := set .spec "egress" (append .spec.egress (dict "ports" (uniq $ports))) }}
    {{- end }}
  {{- end }}
{{- end }}
