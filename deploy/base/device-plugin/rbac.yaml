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
  # It acts as its own node, so the API server lets it reach these only where that node may.
  - {apiGroups: [authentication.k8s.io], resources: [nodes], verbs: ["impersonate:associated-node"]}
  # The labels that the inventory selects on, and the pods that hold devices.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs:
      - impersonate-on:associated-node:list
      - impersonate-on:associated-node:watch
  # To have a pod replaced, within its disruption budget.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs:
      - impersonate-on:associated-node:create

  # The rest it does under its own name.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For `count: nodeinfo`.
  - {apiGroups: [multitenancy.acn.azure.com], resources: [nodeinfo], verbs: [list, watch]}
  # To check who asks for its report or its metrics.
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
---
# Under `onLoss: evict`, the nodes count here the evicted pods whose replacements have not started.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bayplan-device-plugin-evictions
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bayplan-device-plugin-evictions
  namespace: bayplan-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [bayplan-device-plugin-evictions]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bayplan-device-plugin-evictions
  namespace: bayplan-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-device-plugin-evictions}
subjects:
  - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
---
# To see an edit of the inventory, and annotate its own pod, which makes kubelet refresh the file.
# The policy bayplan-own-pod allows no more than that.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bayplan-device-plugin-inventory
  namespace: bayplan-system
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [bayplan-inventory], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bayplan-device-plugin-inventory
  namespace: bayplan-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-device-plugin-inventory}
subjects:
  - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
