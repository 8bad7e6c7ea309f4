# Across the network, the series that name pods are given only for this account's token. Every node
# is sent it, so it must never have another right.
apiVersion: v1
kind: ServiceAccount
metadata: {name: bayplan-metrics, namespace: bayplan-system}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: bayplan-metrics-token
  namespace: bayplan-system
  annotations: {kubernetes.io/service-account.name: bayplan-metrics}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: bayplan-metrics}
rules:
  - {apiGroups: [bayplan.dev], resources: [nodestates/metrics], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: bayplan-metrics}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-metrics}
subjects:
  - {kind: ServiceAccount, name: bayplan-metrics, namespace: bayplan-system}
