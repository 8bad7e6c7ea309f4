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
  # It acts as its own node, so the API server lets it reach these only where that node may.
  - {apiGroups: [authentication.k8s.io], resources: [nodes], verbs: ["impersonate:associated-node"]}
  # The slices' owner, and the labels that the inventory selects on.
  - apiGroups: [""]
    resources: [nodes]
    verbs:
      - impersonate-on:associated-node:get
      - impersonate-on:associated-node:list
      - impersonate-on:associated-node:watch
  # Who still uses a claim.
  - apiGroups: [""]
    resources: [pods]
    verbs:
      - impersonate-on:associated-node:list
      - impersonate-on:associated-node:watch
  # What kubelet asks it to prepare.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs:
      - impersonate-on:associated-node:get
  # To offer this node's devices.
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
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, list, create, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For `count: nodeinfo`.
  - {apiGroups: [multitenancy.acn.azure.com], resources: [nodeinfo], verbs: [list, watch]}
  # To check who asks for its report or its metrics.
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
# A class can carry parameters, and can capture an extended resource. The driver may create only
# classes that select one resource, and may change nothing in a class but that resource's name.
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
        operations: [CREATE, UPDATE]
        resources: [deviceclasses]
  matchConditions:
    - name: is-the-driver
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-dra-driver$')
  variables:
    - name: spec
      expression: dyn(object).spec
    - name: selectors
      expression: >-
        has(variables.spec.selectors) ? variables.spec.selectors.map(s, s.cel.expression) : []
    - name: name
      expression: >-
        has(variables.spec.extendedResourceName) ? variables.spec.extendedResourceName : ''
    - name: label
      expression: "'bayplan.dev/extended-resource'"
    # With another --driver-name, change it here too. A long name is cut in the attribute.
    - name: selectsName
      expression: >-
        variables.selectors.exists(s,
          s.matches(r'^device\.driver == "devices\.bayplan\.dev" && device\.attributes\["devices\.bayplan\.dev"\]\.resource == "[A-Za-z0-9./_-]+"$')
          && (s.split('"')[5] == variables.name
            || (size(variables.name) > 64 && s.split('"')[5].startsWith(variables.name.substring(0, 55)))))
  validations:
    - expression: oldObject != null || variables.spec.all(field, field == 'selectors')
      message: the driver's DeviceClasses may hold nothing but the canonical selector
    - expression: >-
        oldObject != null || (size(variables.selectors) == 1
        && variables.selectors[0].matches(r'^device\.driver == "[a-z0-9.-]+" && device\.attributes\["[a-z0-9.-]+"\]\.resource == "[A-Za-z0-9./_-]+"$')
        && variables.selectors[0].split('"')[1] == variables.selectors[0].split('"')[3])
      message: >-
        the driver's DeviceClasses must have the canonical selector alone:
        device.driver == "DRIVER" && device.attributes["DRIVER"].resource == "RESOURCE"
    - expression: >-
        oldObject == null || [[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]].all(pair,
          pair[0].spec.all(f, f == 'extendedResourceName' || (f in pair[1].spec && pair[0].spec[f] == pair[1].spec[f]))
          && ['annotations', 'finalizers', 'ownerReferences'].all(f,
            !(f in pair[0].metadata) || (f in pair[1].metadata && pair[0].metadata[f] == pair[1].metadata[f]))
          && (!has(pair[0].metadata.labels) || pair[0].metadata.labels.all(k, k == variables.label
            || (has(pair[1].metadata.labels) && k in pair[1].metadata.labels && pair[0].metadata.labels[k] == pair[1].metadata.labels[k]))))
      message: the driver may change nothing in a DeviceClass but its extendedResourceName
    - expression: >-
        oldObject == null || !has(dyn(oldObject).spec.extendedResourceName)
        || variables.label in oldObject.metadata.?labels.orValue({})
      message: the driver may not change an extendedResourceName that someone else set
    - expression: >-
        variables.name == '' || (variables.selectsName && variables.label in object.metadata.?labels.orValue({}))
      message: >-
        the driver may give a DeviceClass only the name of the resource that it selects, together
        with the label bayplan.dev/extended-resource
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-dra-driver-canonical-classes
spec:
  policyName: bayplan-dra-driver-canonical-classes
  validationActions: [Deny]
---
# A class's name holds for the whole cluster, so one node's word is not enough: the inventory must
# have that name. A missing parameter denies whatever a policy matches, so it matches by label.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-dra-driver-inventory-names
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: bayplan.dev/extended-resource, operator: Exists}]
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [deviceclasses]
  matchConditions:
    - name: is-the-driver
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-dra-driver$')
    - name: has-a-name
      expression: has(dyn(object).spec.extendedResourceName)
  variables:
    - name: name
      expression: dyn(object).spec.extendedResourceName
    # The key `name` with a value, outside a comment, in block YAML, flow YAML or JSON.
    - name: key
      expression: >-
        r'(?m)^([^#\n]*[\s{,])?["\x27]?name["\x27]?\s*:\s*["\x27]?'
    - name: end
      expression: >-
        r'(["\x27,}\s]|$)'
    - name: entry
      expression: variables.key + variables.name.replace('.', '[.]') + variables.end
    # A share, such as nvidia.com/gpu-10gi, is named after its resource.
    - name: shared
      expression: >-
        variables.name.matches('-[0-9]+[gm]i$')
        ? variables.key + variables.name.substring(0, variables.name.lastIndexOf('-')).replace('.', '[.]') + variables.end
        : variables.entry
  validations:
    - expression: >-
        has(params.data) && params.data.exists(k, params.data[k].matches(variables.entry)
        || (params.data[k].contains('shares') && params.data[k].matches(variables.shared)))
      messageExpression: "'the ConfigMap ' + params.metadata.name + ' has no resource named ' + variables.name"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-dra-driver-inventory-names
spec:
  policyName: bayplan-dra-driver-inventory-names
  paramRef: {name: bayplan-inventory, namespace: bayplan-system, parameterNotFoundAction: Deny}
  validationActions: [Deny]
---
# Under `onLoss: evict`, the nodes count here the evicted pods whose replacements have not started.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bayplan-dra-driver-evictions
  namespace: bayplan-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bayplan-dra-driver-evictions
  namespace: bayplan-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [bayplan-dra-driver-evictions]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bayplan-dra-driver-evictions
  namespace: bayplan-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-dra-driver-evictions}
subjects:
  - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
---
# To see an edit of the inventory, and annotate its own pod, which makes kubelet refresh the file.
# The policy bayplan-own-pod allows no more than that.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bayplan-dra-driver-inventory
  namespace: bayplan-system
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [bayplan-inventory], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bayplan-dra-driver-inventory
  namespace: bayplan-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-dra-driver-inventory}
subjects:
  - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
