apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-orm
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-orm
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-orm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-orm}
subjects:
  - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
