apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-podresources
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-podresources
rules:
  # It acts as its own node, so the API server lets it reach these only where that node may.
  - {apiGroups: [authentication.k8s.io], resources: [nodes], verbs: ["impersonate:associated-node"]}
  # Kubelet's answer has no UIDs or labels, and before 1.34 it includes finished pods.
  - apiGroups: [""]
    resources: [pods]
    verbs:
      - impersonate-on:associated-node:list
      - impersonate-on:associated-node:watch
  # Nor does it say which request of a claim a device is for.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs:
      - impersonate-on:associated-node:get

  # The rest it does under its own name.
  # To check who asks for its report or its metrics.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-podresources
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-podresources}
subjects:
  - {kind: ServiceAccount, name: bayplan-podresources, namespace: bayplan-system}
