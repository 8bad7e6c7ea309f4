# Written by `make chart` from deploy/components/before-1.36. Edit that, not this.
objects:
  ClusterRole/bayplan-eviction:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-eviction}
    rules:
    - apiGroups: ['']
      resources: [pods]
      verbs: [delete]
    - apiGroups: ['']
      resources: [pods/eviction]
      verbs: [create]
  ClusterRole/bayplan-wide-device-plugin:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-wide-device-plugin}
    rules:
    - apiGroups: ['']
      resources: [nodes, pods]
      verbs: [list, watch]
  ClusterRole/bayplan-wide-drivers:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-wide-drivers}
    rules:
    - apiGroups: ['']
      resources: [nodes]
      verbs: [get, list, watch]
    - apiGroups: ['']
      resources: [pods]
      verbs: [list, watch]
    - apiGroups: [resource.k8s.io]
      resources: [resourceclaims]
      verbs: [get, list]
    - apiGroups: [resource.k8s.io]
      resources: [resourceslices]
      verbs: [list, watch, create, update, delete]
  ClusterRole/bayplan-wide-podresources:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-wide-podresources}
    rules:
    - apiGroups: ['']
      resources: [pods]
      verbs: [list, watch]
    - apiGroups: [resource.k8s.io]
      resources: [resourceclaims]
      verbs: [get]
  ClusterRoleBinding/bayplan-eviction:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-eviction}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-eviction}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
    - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
    - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-wide-device-plugin:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-wide-device-plugin}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-wide-device-plugin}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-wide-drivers:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-wide-drivers}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-wide-drivers}
    subjects:
    - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
    - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-wide-podresources:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-wide-podresources}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-wide-podresources}
    subjects:
    - {kind: ServiceAccount, name: bayplan-podresources, namespace: bayplan-system}
  ValidatingAdmissionPolicy/bayplan-dra-driver-own-slices:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-dra-driver-own-slices}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username.matches(''^system:serviceaccount:[^:]+:bayplan-dra-driver$'')',
        name: is-the-driver}
      matchConstraints:
        resourceRules:
        - apiGroups: [resource.k8s.io]
          apiVersions: ['*']
          operations: [CREATE, UPDATE, DELETE]
          resources: [resourceslices]
      validations:
      - {expression: variables.node != '', message: 'the token is not bound to a node, so it may not change
          ResourceSlices'}
      - {expression: 'variables.slices.all(s, has(s.nodeName) && s.nodeName == variables.node)', messageExpression: '''the
          driver on '' + variables.node + '' may only change the ResourceSlices of that node'''}
      - {expression: 'request.operation == ''DELETE'' || variables.slices.all(s, has(s.pool) && s.pool.name
          == variables.node)', messageExpression: '''the driver on '' + variables.node + '' may only publish
          the pool of that name'''}
      variables:
      - {expression: 'request.userInfo.?extra[?''authentication.kubernetes.io/node-name''][?0].orValue('''')',
        name: node}
      - {expression: '[dyn(object), dyn(oldObject)].filter(s, s != null).map(s, has(s.spec) ? s.spec :
          s)', name: slices}
  ValidatingAdmissionPolicy/bayplan-eviction-own-pods:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-eviction-own-pods}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username.matches(''^system:serviceaccount:[^:]+:bayplan-(device-plugin|dra-driver|orm)$'')',
        name: is-a-node-service}
      matchConstraints:
        resourceRules:
        - apiGroups: ['']
          apiVersions: [v1]
          operations: [DELETE]
          resources: [pods]
        - apiGroups: ['']
          apiVersions: [v1]
          operations: [CREATE]
          resources: [pods/eviction]
      validations:
      - {expression: 'request.operation == ''DELETE'' || request.?dryRun.orValue(false)', message: bayplan
          may only make an Eviction as a dry run}
      - {expression: 'request.operation != ''DELETE'' || (variables.node != '''' && variables.pod.spec.?nodeName.orValue('''')
          == variables.node)', message: a bayplan service may only delete the pods of the node that its
          token is bound to}
      - {expression: 'request.operation != ''DELETE'' || variables.pod.metadata.?ownerReferences.orValue([]).exists(
          owner, owner.?controller.orValue(false) && owner.kind != ''Node'')', message: 'bayplan may not
          delete a static pod, or one that has no controller'}
      variables:
      - {expression: 'request.userInfo.?extra[?''authentication.kubernetes.io/node-name''][?0].orValue('''')',
        name: node}
      - {expression: dyn(oldObject), name: pod}
  ValidatingAdmissionPolicy/bayplan-orm-own-slices:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-orm-own-slices}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username.matches(''^system:serviceaccount:[^:]+:bayplan-orm$'')',
        name: is-the-orm}
      matchConstraints:
        resourceRules:
        - apiGroups: [resource.k8s.io]
          apiVersions: ['*']
          operations: [CREATE, UPDATE, DELETE]
          resources: [resourceslices]
      validations:
      - {expression: variables.node != '', message: 'the token is not bound to a node, so it may not change
          ResourceSlices'}
      - {expression: 'variables.slices.all(s, s.driver == ''cpus.bayplan.dev'' && has(s.nodeName) && s.nodeName
          == variables.node && (request.operation == ''DELETE'' || s.pool.name == variables.node))', messageExpression: '''the
          ORM on '' + variables.node + '' may only offer the CPUs of that node'''}
      variables:
      - {expression: 'request.userInfo.?extra[?''authentication.kubernetes.io/node-name''][?0].orValue('''')',
        name: node}
      - {expression: '[dyn(object), dyn(oldObject)].filter(s, s != null).map(s, s.spec)', name: slices}
  ValidatingAdmissionPolicyBinding/bayplan-dra-driver-own-slices:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-dra-driver-own-slices}
    spec:
      policyName: bayplan-dra-driver-own-slices
      validationActions: [Deny]
  ValidatingAdmissionPolicyBinding/bayplan-eviction-own-pods:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-eviction-own-pods}
    spec:
      policyName: bayplan-eviction-own-pods
      validationActions: [Deny]
  ValidatingAdmissionPolicyBinding/bayplan-orm-own-slices:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-orm-own-slices}
    spec:
      policyName: bayplan-orm-own-slices
      validationActions: [Deny]
edits:
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'false'}
    remove:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'true'}
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'false'}
    remove:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'true'}
  DaemonSet/bayplan-orm:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'false'}
    remove:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'true'}
  DaemonSet/bayplan-podresources:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'false'}
    remove:
    - {name: BAYPLAN_ACT_AS_NODE, value: 'true'}
