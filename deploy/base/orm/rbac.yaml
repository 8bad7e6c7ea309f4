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
rules:
  # This node's pods: their containers in order, their priority, and when they end.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # This node's labels, where the inventory differs by node.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Where DRA devices are, and which ones a container has when kubelet doesn't say.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  # To check who asks for its report through a port-forward.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-orm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-orm}
subjects:
  - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
