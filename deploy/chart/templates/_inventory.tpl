{{- define "bayplan.setInventory" }}
  {{- /* Such as the output of a command that failed. It would withdraw every device. */}}
  {{- if eq (toJson .root.Values.inventory) `""` }}
    {{- fail "inventory: the file is empty; to offer nothing, leave the value out" }}
  {{- end }}
  {{- with $inventory := .root.Values.inventory }}
    {{- if kindIs "map" . }}
      {{- include "bayplan.checkIds" (dict "value" . "path" "inventory") }}
      {{- $header := dict "apiVersion" "bayplan.dev/v1alpha1" "kind" "Inventory" }}
      {{- $inventory = mergeOverwrite $header . | toYaml }}
    {{- end }}
    {{- include "bayplan.checkInventory" (dict "root" $.root "text" $inventory) }}
    {{- $_ := set (get $.objects "ConfigMap/bayplan-inventory").data "inventory.yaml" $inventory }}
  {{- end }}
{{- end }}

{{/* Helm has turned an unquoted 0403 into 259 by now, and that would select the wrong device. */}}
{{- define "bayplan.checkIds" }}
  {{- if or (kindIs "map" .value) (kindIs "slice" .value) }}
    {{- range $key, $inner := .value }}
      {{- if ne (toString $key) "attributes" }}
        {{- include "bayplan.checkIds" (dict "value" $inner "path" (printf "%s.%v" $.path $key)) }}
      {{- end }}
    {{- end }}
  {{- else if not (kindIs "string" .value) }}
    {{- if regexMatch `\.(vendor|product|device|class|serial|port|fileMode)(\.[0-9]+)?$` .path }}
      {{- fail (printf "%s must be quoted: Helm read it as the number %v" .path .value) }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Refuses a mistyped key or word, which every node would. Only the services check the rest. */}}
{{- define "bayplan.checkInventory" }}
  {{- $found := fromYaml .text }}
  {{- if hasKey $found "Error" }}{{ fail (print "inventory: " $found.Error) }}{{ end }}
  {{- $isGeneric := and (not (hasKey $found "apiVersion")) (pick $found "devices" "device" "domain") }}
  {{- if not $isGeneric }}
    {{- $rule := .root.Files.Get "generated/inventory-keys.yaml" | fromYaml }}
    {{- include "bayplan.checkKeys" (dict "value" $found "rule" $rule "path" "inventory") }}
  {{- end }}
{{- end }}

{{- define "bayplan.checkKeys" }}
  {{- $rule := .rule }}
  {{- if kindIs "slice" .value }}
    {{- range $number, $item := .value }}
      {{- include "bayplan.checkKeys" (dict "value" $item "rule" $rule "path" (printf "%s[%d]" $.path $number)) }}
    {{- end }}
  {{- else if and (kindIs "map" .value) (hasKey $rule "keys") }}
    {{- /* A resource without a built-in source may have one from a package in the image. */}}
    {{- $lacksSource := hasKey $rule "sources" }}
    {{- range $rule.sources }}{{ if hasKey $.value . }}{{ $lacksSource = false }}{{ end }}{{ end }}
    {{- $unknown := list }}
    {{- range $key, $inner := .value }}
      {{- if hasKey $rule.keys $key }}
        {{- include "bayplan.checkKeys" (dict "value" $inner "rule" (get $rule.keys $key) "path" (print $.path "." $key)) }}
      {{- else }}
        {{- $unknown = append $unknown (quote $key) }}
        {{- /* `path`, `USB` or `cuont` is no such source. */}}
        {{- range $rule.sources }}
          {{- if deepEqual (splitList "" . | sortAlpha) (splitList "" $key | sortAlpha) }}{{ $lacksSource = false }}{{ end }}
        {{- end }}
        {{- if pick $rule.keys (lower $key) (print (lower $key) "s") }}{{ $lacksSource = false }}{{ end }}
      {{- end }}
    {{- end }}
    {{- if gt (len $unknown) (ternary 1 0 $lacksSource) }}
      {{- fail (printf "%s: unknown key %s; use one of %s" .path (join " or " $unknown) (keys $rule.keys | sortAlpha | join ", ")) }}
    {{- else if and $lacksSource (not $unknown) }}
      {{- fail (printf "%s needs a source; add one of %s" .path (join ", " $rule.sources)) }}
    {{- end }}
    {{- range $rule.required }}
      {{- if kindIs "invalid" (index $.value .) }}{{ fail (printf "%s: add the key %q" $.path .) }}{{ end }}
    {{- end }}
  {{- else if and (kindIs "string" .value) $rule.enum (not (has .value $rule.enum)) }}
    {{- fail (printf "%s: %q is not known; use one of %s" .path .value (join ", " $rule.enum)) }}
  {{- end }}
{{- end }}
