# Written by `make chart` from deploy/base/common. Edit that, not this.
objects:
  ResourceQuota/bayplan-node-services:
    apiVersion: v1
    kind: ResourceQuota
    metadata: {name: bayplan-node-services, namespace: bayplan-system}
    spec:
      hard: {pods: 1G}
      scopeSelector:
        matchExpressions:
        - operator: In
          scopeName: PriorityClass
          values: [system-node-critical]
  ServiceAccount/bayplan-cli:
    apiVersion: v1
    automountServiceAccountToken: false
    kind: ServiceAccount
    metadata: {name: bayplan-cli, namespace: bayplan-system}
  ClusterRole/bayplan-reader:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-reader}
    rules:
    - apiGroups: [bayplan.dev]
      resources: [nodestates]
      verbs: [get, list, watch]
  ClusterRoleBinding/bayplan-cli:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-cli}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-reader}
    subjects:
    - {kind: ServiceAccount, name: bayplan-cli, namespace: bayplan-system}
  ConfigMap/bayplan-inventory:
    apiVersion: v1
    data:
      inventory.yaml: |
        # What bayplan offers; docs/inventory.md explains it. Edit it and apply again: the services pick
        # up the change within seconds, and nothing restarts.
        apiVersion: bayplan.dev/v1alpha1
        kind: Inventory
        placement:
          mode: annotated
        resources:
          # - name: example.com/serial
          #   paths: [/dev/ttyUSB*]
          # - name: example.com/fuse
          #   paths: [/dev/fuse]
          #   replicas: 10
    kind: ConfigMap
    metadata: {name: bayplan-inventory, namespace: bayplan-system}
  PriorityClass/bayplan-cluster-service:
    apiVersion: scheduling.k8s.io/v1
    description: Outlasts ordinary pods, and evicts none, since no pod's start depends on it.
    kind: PriorityClass
    metadata: {name: bayplan-cluster-service}
    preemptionPolicy: Never
    value: 1000000
  ValidatingAdmissionPolicy/bayplan-own-pod:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-own-pod}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username.matches(''^system:serviceaccount:[^:]+:bayplan-(device-plugin|dra-driver|orm)$'')',
        name: is-a-node-service}
      matchConstraints:
        resourceRules:
        - apiGroups: ['']
          apiVersions: [v1]
          operations: [UPDATE]
          resources: [pods/status]
      validations:
      - {expression: 'request.userInfo.?extra[?''authentication.kubernetes.io/pod-uid''][?0].orValue('''')
          == dyn(oldObject).metadata.uid', message: a node service may annotate only its own pod}
      - expression: |-
          dyn(object).status == dyn(oldObject).status && [[dyn(object).metadata, dyn(oldObject).metadata], [dyn(oldObject).metadata, dyn(object).metadata]].all(pair,

            ['labels', 'finalizers'].all(f, !(f in pair[0]) || (f in pair[1] && pair[0][f] == pair[1][f]))
            && (!has(pair[0].annotations) || pair[0].annotations.all(k, k == 'bayplan.dev/sync-requested'
              || (has(pair[1].annotations) && k in pair[1].annotations && pair[0].annotations[k] == pair[1].annotations[k]))))
        message: a node service may change nothing in its pod but the annotation bayplan.dev/sync-requested
  ValidatingAdmissionPolicyBinding/bayplan-own-pod:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-own-pod}
    spec:
      policyName: bayplan-own-pod
      validationActions: [Deny]
  NetworkPolicy/bayplan-deny-by-default:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-deny-by-default, namespace: bayplan-system}
    spec:
      podSelector:
        matchLabels: {app.kubernetes.io/part-of: bayplan}
      policyTypes: [Ingress, Egress]
edits: {}
