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
  # This node's labels, where the inventory differs by node; and its UID, to own its slices.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # Where DRA devices are, and which ones a container has when kubelet doesn't say.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
  # In mode claims, to offer this node's CPUs. The policies below confine both.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, create]}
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
---
# RBAC cannot confine an account by node. A pod's token names its node, and this compares the two.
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
# A class can carry parameters, and can capture an extended resource. The ORM's does neither.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-orm-own-class
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [deviceclasses]
  matchConditions:
    - name: is-the-orm
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-orm$')
  variables:
    - name: spec
      expression: dyn(object).spec
  validations:
    - expression: >-
        object.metadata.name == 'cpus.bayplan.dev' && variables.spec.all(field, field == 'selectors')
        && variables.spec.selectors.map(s, s.cel.expression) == ['device.driver == "cpus.bayplan.dev"']
      message: the ORM may only create the class cpus.bayplan.dev, which selects its own devices
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-orm-own-class
spec:
  policyName: bayplan-orm-own-class
  validationActions: [Deny]
