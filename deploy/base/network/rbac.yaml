apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-dra-driver-claim-status
rules:
  # To show each interface in its claim's status.devices.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
  # From Kubernetes 1.36, this confines that to its own devices on its own node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [devices.bayplan.dev]
    verbs: ["associated-node:patch"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-dra-driver-claim-status
roleRef:
  {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-dra-driver-claim-status}
subjects:
  - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
