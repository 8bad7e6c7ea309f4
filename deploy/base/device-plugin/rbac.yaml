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
rules:
  # The labels that the inventory selects on, and the pods that hold devices.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  # To tell a pod that its device has failed.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For `count: nodeinfo`.
  - {apiGroups: [multitenancy.acn.azure.com], resources: [nodeinfo], verbs: [list, watch]}
  # To check who asks for its report through a port-forward.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-device-plugin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-device-plugin}
subjects:
  - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
