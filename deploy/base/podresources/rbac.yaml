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
  # Kubelet's answer has no UIDs or labels, and before 1.34 it includes finished pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To check who asks for its report through a port-forward.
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
