# Written by `make chart` from deploy/components/monitoring. Edit that, not this.
objects:
  ServiceAccount/bayplan-metrics:
    apiVersion: v1
    automountServiceAccountToken: false
    kind: ServiceAccount
    metadata: {name: bayplan-metrics, namespace: bayplan-system}
  ClusterRole/bayplan-metrics:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-metrics}
    rules:
    - apiGroups: [bayplan.dev]
      resources: [nodestates/metrics]
      verbs: [get]
  ClusterRoleBinding/bayplan-metrics:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-metrics}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-metrics}
    subjects:
    - {kind: ServiceAccount, name: bayplan-metrics, namespace: bayplan-system}
  ConfigMap/bayplan-dashboard:
    apiVersion: v1
    data:
      bayplan.json: |
        {
          "uid": "bayplan",
          "title": "bayplan",
          "schemaVersion": 39,
          "time": {"from": "now-6h", "to": "now"},
          "templating": {
            "list": [
              {"name": "source", "type": "datasource", "query": "prometheus"},
              {"name": "node", "type": "query", "datasource": {"type": "prometheus", "uid": "$source"}, "query": "label_values(up{job=~\"bayplan-.+\"}, node)", "refresh": 2, "multi": true, "includeAll": true, "allValue": ".*", "current": {"text": "All", "value": "$__all"}}
            ]
          },
          "panels": [
            {
              "id": 1,
              "title": "Free devices and exclusive CPUs",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 0, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "short", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (resource) (bayplan_resource_free{node=~\"$node\"})", "legendFormat": "{{resource}}"}]
            },
            {
              "id": 2,
              "title": "Unhealthy devices",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 0, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "short", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (resource) (bayplan_resource_unhealthy{node=~\"$node\"})", "legendFormat": "{{resource}}"}]
            },
            {
              "id": 3,
              "title": "Devices held, by namespace",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 8, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "short", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (namespace, resource) (bayplan_container_device{node=~\"$node\"})", "legendFormat": "{{namespace}}: {{resource}}"}]
            },
            {
              "id": 4,
              "title": "Exclusive CPUs held, by namespace",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 8, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "short", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (namespace) (bayplan_container_exclusive_cpus{node=~\"$node\"})", "legendFormat": "{{namespace}}"}]
            },
            {
              "id": 5,
              "title": "Placements",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 16, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "ops", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (outcome) (rate(bayplan_orm_decisions_total{node=~\"$node\"}[$__rate_interval]))", "legendFormat": "{{outcome}}"}]
            },
            {
              "id": 6,
              "title": "Claims",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 16, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "ops", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (operation, outcome) (rate(bayplan_dra_claim_operations_total{node=~\"$node\"}[$__rate_interval]))", "legendFormat": "{{operation}}: {{outcome}}"}]
            },
            {
              "id": 7,
              "title": "Time that the runtime waits, p99",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 24, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "s", "min": 0}},
              "targets": [{"refId": "A", "expr": "histogram_quantile(0.99, sum by (le, event) (rate(bayplan_orm_handler_seconds_bucket{node=~\"$node\"}[$__rate_interval])))", "legendFormat": "{{event}}"}]
            },
            {
              "id": 8,
              "title": "Time to answer a call, p99",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 24, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "s", "min": 0}},
              "targets": [{"refId": "A", "expr": "histogram_quantile(0.99, sum by (le, method) (rate(bayplan_rpc_seconds_bucket{node=~\"$node\"}[$__rate_interval])))", "legendFormat": "{{method}}"}]
            },
            {
              "id": 9,
              "title": "Nodes kept by each informer",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 32, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "short", "min": 0}},
              "targets": [{"refId": "A", "expr": "bayplan_informer_nodes", "legendFormat": "{{instance}}"}]
            },
            {
              "id": 10,
              "title": "Resident memory, highest",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 32, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "bytes", "min": 0}},
              "targets": [{"refId": "A", "expr": "max by (job) (process_resident_memory_bytes{job=~\"bayplan-.+\", node=~\"$node\"})", "legendFormat": "{{job}}"}]
            },
            {
              "id": 11,
              "title": "Pods and their devices",
              "type": "table",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 40, "w": 24, "h": 8},
              "transformations": [{"id": "organize", "options": {"excludeByName": {"Time": true, "Value": true}}}],
              "targets": [{"refId": "A", "expr": "max by (namespace, pod, container, node, resource, id) (bayplan_container_device{node=~\"$node\"} * on (node, resource, device) group_left (id) bayplan_device_info)", "instant": true, "format": "table"}]
            },
            {
              "id": 12,
              "title": "GPU memory used, of each share",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 48, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "percentunit", "min": 0}},
              "targets": [{"refId": "A", "expr": "bayplan_container_gpu_memory_used_bytes{node=~\"$node\"} / bayplan_container_gpu_memory_limit_bytes", "legendFormat": "{{namespace}}/{{pod}} {{id}}"}]
            },
            {
              "id": 13,
              "title": "GPU memory used, by namespace",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 48, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "bytes", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (namespace) (bayplan_container_gpu_memory_used_bytes{node=~\"$node\"})", "legendFormat": "{{namespace}}"}]
            },
            {
              "id": 14,
              "title": "How busy GPUs are",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 56, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "percentunit", "min": 0}},
              "targets": [{"refId": "A", "expr": "bayplan_container_busy_ratio{node=~\"$node\", resource!=\"cpu\"}", "legendFormat": "{{namespace}}/{{pod}} {{id}}"}]
            },
            {
              "id": 15,
              "title": "How busy exclusive CPUs are",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 56, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "percentunit", "min": 0}},
              "targets": [{"refId": "A", "expr": "bayplan_container_busy_ratio{node=~\"$node\", resource=\"cpu\"}", "legendFormat": "{{namespace}}/{{pod}}"}]
            },
            {
              "id": 16,
              "title": "Held idle for",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 0, "y": 64, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "s", "min": 0}},
              "targets": [{"refId": "A", "expr": "time() - bayplan_container_idle_since_timestamp_seconds{node=~\"$node\"}", "legendFormat": "{{namespace}}/{{pod}} {{resource}}"}]
            },
            {
              "id": 17,
              "title": "Containers ended over their share",
              "type": "timeseries",
              "datasource": {"type": "prometheus", "uid": "$source"},
              "gridPos": {"x": 12, "y": 64, "w": 12, "h": 8},
              "fieldConfig": {"defaults": {"unit": "short", "min": 0}},
              "targets": [{"refId": "A", "expr": "sum by (resource) (increase(bayplan_gpu_overruns_total{node=~\"$node\"}[$__rate_interval]))", "legendFormat": "{{resource}}"}]
            }
          ]
        }
    kind: ConfigMap
    metadata:
      labels: {grafana_dashboard: '1'}
      name: bayplan-dashboard
      namespace: bayplan-system
  ConfigMap/bayplan-prometheus:
    apiVersion: v1
    data:
      alerts.yaml: |
        groups:
          - name: bayplan
            rules:
              - alert: BayplanServiceDown
                expr: up{job=~"bayplan-.+"} == 0
                for: 5m
                labels: {severity: critical}
                annotations:
                  summary: >-
                    {{ $labels.job }} on {{ $labels.node }} does not answer.
              - alert: BayplanInventoryRefused
                expr: bayplan_inventory_valid == 0
                for: 5m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    {{ $labels.job }} on {{ $labels.node }} refused the inventory and keeps the last good
                    one. Its log has the reason.
              - alert: BayplanDeviceUnhealthy
                # The first metric names the resource, but only podresources has it, and it counts a
                # cordoned device too.
                expr: >-
                  (bayplan_resource_unhealthy > 0 unless on (node) bayplan_attention{kind="device-cordoned"} > 0)
                  or on (node) sum by (node) (bayplan_attention{kind=~"device-lost|device-unhealthy"}) > 0
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    {{ $value }} of {{ or $labels.resource "the devices" }} on {{ $labels.node }} are
                    unhealthy.
              - alert: BayplanDeviceStillCordoned
                # A cordon is an operator's own doing, but is easily forgotten.
                expr: sum by (node) (bayplan_attention{kind="device-cordoned"}) > 0
                for: 24h
                labels: {severity: info}
                annotations:
                  summary: >-
                    A device on {{ $labels.node }} has been cordoned for a day; run bayplan status.
              - alert: BayplanReportStale
                expr: bayplan_podresources_source_up == 0
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    podresources on {{ $labels.node }} cannot reach {{ $labels.source }}, so who holds what
                    may be out of date.
              - alert: BayplanPodRefused
                expr: bayplan_attention{kind="pod-refused"} > 0
                for: 5m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    {{ $value }} pods on {{ $labels.node }} are refused their CPUs or memory; run bayplan status.
              - alert: BayplanNeedsAttention
                # Every kind that has no alert of its own.
                expr: >-
                  bayplan_attention{kind!~"pod-refused|device-(lost|unhealthy|cordoned)|inventory-refused"} > 0
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    {{ $labels.job }} on {{ $labels.node }} reports {{ $labels.kind }}; run bayplan status.
              - alert: BayplanClaimsNeedAttention
                expr: bayplan_dra_problems > 0
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    The DRA driver on {{ $labels.node }} reports a problem; run bayplan doctor.
              - alert: BayplanRuntimeDisconnected
                expr: bayplan_orm_nri_connected == 0
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    The ORM on {{ $labels.node }} has no NRI connection, so containers are pinned only
                    after they start.
              - alert: BayplanCpusetsNotEnforced
                expr: increase(bayplan_orm_cgroup_errors_total[10m]) > 0
                for: 15m
                labels: {severity: critical}
                annotations:
                  summary: >-
                    The ORM on {{ $labels.node }} cannot change cgroups, so exclusive CPUs may be shared.
              - alert: BayplanRedisUnreachable
                expr: bayplan_redis_up == 0
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    {{ $labels.job }} on {{ $labels.node }} cannot reach Redis. Pods are unaffected; the
                    cluster view is stale.
              - alert: BayplanInformerUnreachable
                expr: bayplan_report_stream_up == 0
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    {{ $labels.job }} on {{ $labels.node }} cannot send its report to the informer. Pods are
                    unaffected; the cluster view is stale.
              - alert: BayplanInformerBehind
                expr: bayplan_informer_unsynced_nodes > 0
                for: 15m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    The informer at {{ $labels.instance }} has not caught up with {{ $value }} nodes.
              - alert: BayplanTaskFailing
                expr: increase(bayplan_task_restarts_total[10m]) > 5
                for: 10m
                labels: {severity: warning}
                annotations:
                  summary: >-
                    The task {{ $labels.task }} of {{ $labels.job }} on {{ $labels.node }} keeps failing.
      scrape.yaml: |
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
    kind: ConfigMap
    metadata: {name: bayplan-prometheus, namespace: bayplan-system}
  Secret/bayplan-metrics-token:
    apiVersion: v1
    kind: Secret
    metadata:
      annotations: {kubernetes.io/service-account.name: bayplan-metrics}
      name: bayplan-metrics-token
      namespace: bayplan-system
    type: kubernetes.io/service-account-token
  NetworkPolicy/bayplan-informer-metrics:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-informer-metrics, namespace: bayplan-system}
    spec:
      ingress:
      - from:
        - namespaceSelector: {}
        ports:
        - {port: http}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer}
      policyTypes: [Ingress]
edits:
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - name: HTTP_HOST
      valueFrom:
        fieldRef: {fieldPath: status.podIP}
    remove:
    - {name: HTTP_HOST, value: 127.0.0.1}
  - at: [spec, template, spec, containers, livenessProbe, httpGet]
    key: host
  - at: [spec, template, spec, containers, readinessProbe, httpGet]
    key: host
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - name: HTTP_HOST
      valueFrom:
        fieldRef: {fieldPath: status.podIP}
    remove:
    - {name: HTTP_HOST, value: 127.0.0.1}
  - at: [spec, template, spec, containers, livenessProbe, httpGet]
    key: host
  - at: [spec, template, spec, containers, readinessProbe, httpGet]
    key: host
  DaemonSet/bayplan-orm:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - name: HTTP_HOST
      valueFrom:
        fieldRef: {fieldPath: status.podIP}
    remove:
    - {name: HTTP_HOST, value: 127.0.0.1}
  - at: [spec, template, spec, containers, livenessProbe, httpGet]
    key: host
  - at: [spec, template, spec, containers, readinessProbe, httpGet]
    key: host
  DaemonSet/bayplan-podresources:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - name: HTTP_HOST
      valueFrom:
        fieldRef: {fieldPath: status.podIP}
    remove:
    - {name: HTTP_HOST, value: 127.0.0.1}
  - at: [spec, template, spec, containers, livenessProbe, httpGet]
    key: host
  - at: [spec, template, spec, containers, readinessProbe, httpGet]
    key: host
