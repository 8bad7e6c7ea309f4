apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-dra-driver
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-dra-driver
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-dra-driver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-dra-driver}
subjects:
  - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
