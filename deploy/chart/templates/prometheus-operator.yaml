{{- $part := include "bayplan.part" (dict "root" $ "name" "monitoring") | fromJson }}
{{- $files := (get $part.objects "ConfigMap/bayplan-prometheus").data }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bayplan
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: bayplan}
  podMetricsEndpoints:
    - authorization:
        credentials: {name: bayplan-metrics-token, key: token}
      # The node services declare no port, so the relabelings of scrape.yaml give the address.
      relabelings:
        {{- range (first (get $files "scrape.yaml" | fromYaml).scrape_configs).relabel_configs }}
        - {{ toJson . | replace "source_labels" "sourceLabels" | replace "target_label" "targetLabel" }}
        {{- end }}
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: bayplan
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- get $files "alerts.yaml" | nindent 2 }}
{{- end }}
