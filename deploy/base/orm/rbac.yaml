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
  # It acts as its own node, so the API server lets it reach these only where that node may.
  - {apiGroups: [authentication.k8s.io], resources: [nodes], verbs: ["impersonate:associated-node"]}
  # This node's labels, where the inventory differs by node; and its UID, to own its slices.
  - apiGroups: [""]
    resources: [nodes]
    verbs:
      - impersonate-on:associated-node:get
      - impersonate-on:associated-node:list
      - impersonate-on:associated-node:watch
  # Their containers in order, their priority, and when they end.
  - apiGroups: [""]
    resources: [pods]
    verbs:
      - impersonate-on:associated-node:list
      - impersonate-on:associated-node:watch
  # Which DRA devices a container has, when kubelet doesn't say.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs:
      - impersonate-on:associated-node:get
  # Where DRA devices are; and in mode claims, to offer this node's CPUs.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs:
      - impersonate-on:associated-node:list
      - impersonate-on:associated-node:watch
      - impersonate-on:associated-node:create
      - impersonate-on:associated-node:update
      - impersonate-on:associated-node:delete
  # To have a pod replaced, within its disruption budget.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs:
      - impersonate-on:associated-node:create
  # To annotate a pod that waits for it, which makes kubelet try again at once.
  - apiGroups: [""]
    resources: [pods/status]
    verbs:
      - impersonate-on:associated-node:patch

  # The rest it does under its own name.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # To check who asks for its report or its metrics.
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
---
# To see an edit of the inventory, and annotate its own pod, which makes kubelet refresh the file.
# The policy bayplan-own-pod allows no more than that.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bayplan-orm-inventory
  namespace: bayplan-system
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [bayplan-inventory], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bayplan-orm-inventory
  namespace: bayplan-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-orm-inventory}
subjects:
  - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
