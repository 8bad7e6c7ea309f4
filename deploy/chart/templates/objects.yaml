{{- /*
The objects are kustomize's own: `make chart` writes each base and component to generated/ as a
part, which adds some objects and edits others. The values choose the parts, and then adjust them.
*/}}
{{- include "bayplan.checkValues" .Values }}
{{- $objects := dict }}
{{- $choices := deepCopy .Values }}
{{- if kindIs "invalid" .Values.actAsNode }}
  {{- $_ := set $choices "actAsNode" (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- range include "bayplan.parts" $choices | fromYamlArray }}
  {{- include "bayplan.addPart" (dict "root" $ "name" . "objects" $objects) }}
{{- end }}
{{- include "bayplan.setInventory" (dict "root" $ "objects" $objects) }}
{{- include "bayplan.setBackends" (dict "root" $ "objects" $objects) }}
{{- range $objects }}
  {{- if has .kind (list "DaemonSet" "Deployment" "Job") }}
    {{- include "bayplan.adjustWorkload" (dict "root" $ "workload" . "objects" $objects) }}
  {{- end }}
---
{{ toYaml . }}
{{- end }}
