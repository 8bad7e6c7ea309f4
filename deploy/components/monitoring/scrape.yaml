# For Prometheus's scrape_config_files. Each service's job is its name, such as bayplan-orm.
scrape_configs:
  - job_name: bayplan
    # For the series that name pods, give Prometheus the token in the Secret bayplan-metrics-token:
    # authorization: {credentials_file: /etc/bayplan-metrics/token}
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [bayplan-system]}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_annotationpresent_bayplan_dev_metrics_port]
        regex: "true"
        action: keep
      # The node services declare no port, so that two pods can overlap in an update.
      - source_labels:
          [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_annotation_bayplan_dev_metrics_port]
        regex: ([0-9.]+);(.+)
        replacement: $1:$2
        target_label: __address__
      - source_labels:
          [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_annotation_bayplan_dev_metrics_port]
        regex: (.*:.*);(.+)
        replacement: "[$1]:$2"
        target_label: __address__
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name]
        target_label: job
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
