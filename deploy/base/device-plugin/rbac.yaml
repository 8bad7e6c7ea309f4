apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-device-plugin
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-device-plugin
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-device-plugin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-device-plugin}
subjects:
  - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
