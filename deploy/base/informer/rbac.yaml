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
rules:
  - apiGroups: [""]
    resources: [nodes, pods, persistentvolumeclaims]
    verbs: [list, watch]
  - apiGroups: [slo.koordinator.sh]
    resources: [nodeslos, nodemetrics]
    verbs: [list, watch]
  - apiGroups: [slo.koordinator.sh]
    resources: [nodemetrics/status]
    verbs: [patch]
  - apiGroups: [topology.node.k8s.io]
    resources: [noderesourcetopologies]
    verbs: [get, list, watch, create, update]
  - apiGroups: [scheduling.koordinator.sh]
    resources: [devices]
    verbs: [get, list, watch, create, update]
  # To check the informer's own callers.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-informer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-informer}
subjects:
  - {kind: ServiceAccount, name: bayplan-informer, namespace: bayplan-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bayplan-informer
  namespace: bayplan-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [bayplan-kubelet-reader]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bayplan-informer
  namespace: bayplan-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-informer}
subjects:
  - {kind: ServiceAccount, name: bayplan-informer, namespace: bayplan-system}
---
# Kubelets are polled as this account. Root on a node can reuse its token, so it can only read them.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-kubelet-reader
  namespace: bayplan-system
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-kubelet-reader
rules:
  # Before Kubernetes 1.33 the first two need nodes/proxy, which is opt-in.
  - apiGroups: [""]
    resources: [nodes/pods, nodes/configz, nodes/stats]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-kubelet-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-kubelet-reader}
subjects:
  - {kind: ServiceAccount, name: bayplan-kubelet-reader, namespace: bayplan-system}
