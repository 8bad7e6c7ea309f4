# Written by `make chart` from deploy/components/eviction. Edit that, not this.
objects:
  Role/bayplan-device-plugin-evictions:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-device-plugin-evictions, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-device-plugin-evictions]
      resources: [configmaps]
      verbs: [get, patch]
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
  RoleBinding/bayplan-device-plugin-evictions:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-device-plugin-evictions, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-device-plugin-evictions}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-eviction:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-eviction}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-eviction}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
    - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
    - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
  ConfigMap/bayplan-device-plugin-evictions:
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: bayplan-device-plugin-evictions, namespace: bayplan-system}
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
  ValidatingAdmissionPolicyBinding/bayplan-eviction-own-pods:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-eviction-own-pods}
    spec:
      policyName: bayplan-eviction-own-pods
      validationActions: [Deny]
edits: {}
