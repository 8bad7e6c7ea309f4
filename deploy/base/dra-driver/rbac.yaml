apiVersion: v1
kind: ServiceAccount
metadata:
  name: bayplan-dra-driver
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: bayplan-dra-driver
rules:
  # A pod with many claims is read with one list.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, create]}
  # The slices' owner, and the labels that the inventory selects on.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # Who still uses a claim.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For `count: nodeinfo`.
  - {apiGroups: [multitenancy.acn.azure.com], resources: [nodeinfo], verbs: [list, watch]}
  # To check who asks for its report through a port-forward.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: bayplan-dra-driver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-dra-driver}
subjects:
  - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
---
# RBAC cannot confine an account by node. A pod's token names its node, and this compares the two.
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
# A class can carry parameters, and can capture an extended resource. The driver's do neither.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-dra-driver-canonical-classes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [deviceclasses]
  matchConditions:
    - name: is-the-driver
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-dra-driver$')
  variables:
    - name: spec
      expression: dyn(object).spec
    - name: selector
      expression: >-
        has(variables.spec.selectors) && size(variables.spec.selectors) == 1
        ? variables.spec.selectors[0].cel.expression : ''
  validations:
    - expression: variables.spec.all(field, field == 'selectors')
      message: the driver's DeviceClasses may hold nothing but the canonical selector
    - expression: >-
        variables.selector.matches(r'^device\.driver == "[a-z0-9.-]+" && device\.attributes\["[a-z0-9.-]+"\]\.resource == "[A-Za-z0-9./_-]+"$')
        && variables.selector.split('"')[1] == variables.selector.split('"')[3]
      message: >-
        the driver's DeviceClasses must have the canonical selector alone:
        device.driver == "DRIVER" && device.attributes["DRIVER"].resource == "RESOURCE"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-dra-driver-canonical-classes
spec:
  policyName: bayplan-dra-driver-canonical-classes
  validationActions: [Deny]
