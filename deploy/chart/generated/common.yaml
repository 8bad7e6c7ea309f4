# Written by `make chart` from deploy/base/common. Edit that, not this.
objects:
  ServiceAccount/bayplan-cli:
    apiVersion: v1
    automountServiceAccountToken: false
    kind: ServiceAccount
    metadata: {name: bayplan-cli, namespace: bayplan-system}
  ClusterRole/bayplan-reader:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-reader}
    rules:
    - apiGroups: [bayplan.dev]
      resources: [nodestates]
      verbs: [get, list, watch]
  ClusterRoleBinding/bayplan-cli:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-cli}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-reader}
    subjects:
    - {kind: ServiceAccount, name: bayplan-cli, namespace: bayplan-system}
  ConfigMap/bayplan-inventory:
    apiVersion: v1
    data:
      inventory.yaml: |
        # What bayplan offers; docs/inventory.md explains it. Edit it and apply again: the services pick
        # up the change when kubelet refreshes the file, in about a minute, and nothing restarts.
        apiVersion: bayplan.dev/v1alpha1
        kind: Inventory
        placement:
          mode: annotated
        resources:
          # - name: example.com/serial
          #   paths: [/dev/ttyUSB*]
          # - name: example.com/fuse
          #   paths: [/dev/fuse]
          #   replicas: 10
    kind: ConfigMap
    metadata: {name: bayplan-inventory, namespace: bayplan-system}
  PriorityClass/bayplan-cluster-service:
    apiVersion: scheduling.k8s.io/v1
    description: Outlasts ordinary pods, and evicts none, since no pod's start depends on it.
    kind: PriorityClass
    metadata: {name: bayplan-cluster-service}
    preemptionPolicy: Never
    value: 1000000
  NetworkPolicy/bayplan-deny-by-default:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-deny-by-default, namespace: bayplan-system}
    spec:
      podSelector:
        matchLabels: {app.kubernetes.io/part-of: bayplan}
      policyTypes: [Ingress, Egress]
edits: {}
