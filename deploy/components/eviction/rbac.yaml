# RBAC cannot confine an account by node. A pod's token names its node, and this compares the two.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-eviction-own-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
    # In any namespace, so that the policy still holds where an overlay moves the services.
    - name: is-a-node-service
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-(device-plugin|dra-driver|orm)$')
  variables:
    - name: node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: pod
      expression: dyn(oldObject)
  validations:
    # An Eviction names no node, so it only serves to ask what the disruption budgets allow.
    - expression: request.operation == 'DELETE' || request.?dryRun.orValue(false)
      message: bayplan may only make an Eviction as a dry run
    - expression: >-
        request.operation != 'DELETE'
        || (variables.node != '' && variables.pod.spec.?nodeName.orValue('') == variables.node)
      message: a bayplan service may only delete the pods of the node that its token is bound to
    - expression: >-
        request.operation != 'DELETE' || variables.pod.metadata.?ownerReferences.orValue([]).exists(
        owner, owner.?controller.orValue(false) && owner.kind != 'Node')
      message: bayplan may not delete a static pod, or one that has no controller
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-eviction-own-pods
spec:
  policyName: bayplan-eviction-own-pods
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-eviction
rules:
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-eviction
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-eviction}
subjects:
  - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
  - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
  - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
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
