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
  # To read kubelets, as explained below.
  - {apiGroups: [""], resources: [users], resourceNames: ["bayplan:kubelet-reader"], verbs: [impersonate]}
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
# A token that is sent to one kubelet can be replayed to the others, so the informer reads kubelets
# through the API server. That takes nodes/proxy, which also runs commands in any container. It is
# given to a user that has no credentials, and so can be used only through the API server, where this
# policy confines it to three pages.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-kubelet-pages
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [nodes/proxy]}
  matchConditions:
    - name: is-the-informer
      expression: request.userInfo.username == 'bayplan:kubelet-reader'
  validations:
    # A name can also choose a port, as NODE:PORT.
    - expression: >-
        !request.name.contains(':') && object.?path.orValue('') in ['/pods/', '/configz', '/stats/summary']
      message: the informer may read only kubelet's pods, configuration and statistics
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-kubelet-pages
spec:
  policyName: bayplan-kubelet-pages
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-kubelet-pages
rules:
  - {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-kubelet-pages
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-kubelet-pages}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "bayplan:kubelet-reader"}
