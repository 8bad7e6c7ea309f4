# Opens the metrics to the cluster, and adds ConfigMaps for a Prometheus and a Grafana of your own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [account.yaml, network-policy.yaml]
configMapGenerator:
  - name: bayplan-prometheus
    namespace: bayplan-system
    files: [scrape.yaml, alerts.yaml]
    options: {disableNameSuffixHash: true}
  - name: bayplan-dashboard
    namespace: bayplan-system
    files: [bayplan.json=dashboard.json]
    # Grafana's sidecar loads the ConfigMaps that have this label.
    options: {disableNameSuffixHash: true, labels: {grafana_dashboard: "1"}}
patches:
  - path: node-services.yaml
    target: {kind: DaemonSet, name: bayplan-.*}
