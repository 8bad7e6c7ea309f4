apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-informer
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-informer
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-informer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-informer}
subjects:
  - {kind: ServiceAccount, name: bayplan-informer, namespace: bayplan-system}
