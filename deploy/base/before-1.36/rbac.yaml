# The node services' rights on a cluster where they cannot act as their nodes.
#
# RBAC cannot confine an account by node, so they can read what is on every node. Their writes are
# confined by these policies, which compare the object's node with the one that the token names.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-dra-driver-own-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    # In any namespace, so that the policy still holds where an overlay moves the driver.
    - name: is-the-driver
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-dra-driver$')
  variables:
    - name: node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    # Kubernetes 1.30's slices have no spec.
    - name: slices
      expression: >-
        [dyn(object), dyn(oldObject)].filter(s, s != null).map(s, has(s.spec) ? s.spec : s)
  validations:
    - expression: variables.node != ''
      message: the token is not bound to a node, so it may not change ResourceSlices
    - expression: variables.slices.all(s, has(s.nodeName) && s.nodeName == variables.node)
      messageExpression: "'the driver on ' + variables.node + ' may only change the ResourceSlices of that node'"
    # A slice in another node's pool, with a higher generation, would hide that node's devices.
    - expression: >-
        request.operation == 'DELETE' || variables.slices.all(s, has(s.pool) && s.pool.name == variables.node)
      messageExpression: "'the driver on ' + variables.node + ' may only publish the pool of that name'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-dra-driver-own-slices
spec:
  policyName: bayplan-dra-driver-own-slices
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-orm-own-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
  matchConditions:
    - name: is-the-orm
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-orm$')
  variables:
    - name: node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: slices
      expression: >-
        [dyn(object), dyn(oldObject)].filter(s, s != null).map(s, s.spec)
  validations:
    - expression: variables.node != ''
      message: the token is not bound to a node, so it may not change ResourceSlices
    - expression: >-
        variables.slices.all(s, s.driver == 'cpus.bayplan.dev' && has(s.nodeName)
        && s.nodeName == variables.node
        && (request.operation == 'DELETE' || s.pool.name == variables.node))
      messageExpression: "'the ORM on ' + variables.node + ' may only offer the CPUs of that node'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-orm-own-slices
spec:
  policyName: bayplan-orm-own-slices
  validationActions: [Deny]
---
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
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-wide-device-plugin
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-wide-device-plugin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-wide-device-plugin}
subjects:
  - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-wide-drivers
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-wide-drivers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-wide-drivers}
subjects:
  - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
  - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-wide-podresources
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-wide-podresources
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-wide-podresources}
subjects:
  - {kind: ServiceAccount, name: bayplan-podresources, namespace: bayplan-system}
