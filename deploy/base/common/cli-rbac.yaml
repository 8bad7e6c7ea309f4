# Bind this to whoever may call the informer, or ask a node's services. No API server stores
# nodestates.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-reader
rules:
  - apiGroups: [bayplan.dev]
    resources: [nodestates]
    verbs: [get, list, watch]
---
# The bayplan command asks for a short-lived token of this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-cli
  namespace: bayplan-system
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-cli
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-reader}
subjects:
  - {kind: ServiceAccount, name: bayplan-cli, namespace: bayplan-system}
