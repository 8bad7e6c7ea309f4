# Written by `make chart` from deploy/components/openshift. Edit that, not this.
objects:
  RoleBinding/bayplan-node-services-scc:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-node-services-scc, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:openshift:scc:privileged'}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin}
    - {kind: ServiceAccount, name: bayplan-dra-driver}
    - {kind: ServiceAccount, name: bayplan-orm}
    - {kind: ServiceAccount, name: bayplan-podresources}
  NetworkPolicy/bayplan-informer-to-openshift-dns:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-informer-to-openshift-dns, namespace: bayplan-system}
    spec:
      egress:
      - ports:
        - {port: 5353, protocol: UDP}
        - {port: 5353}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer}
      policyTypes: [Egress]
edits:
  Deployment/bayplan-informer:
  - at: [spec, template, spec, securityContext]
    key: fsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsUser
  Deployment/bayplan-jaeger:
  - at: [spec, template, spec, securityContext]
    key: fsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsUser
  Deployment/bayplan-redis:
  - at: [spec, template, spec, securityContext]
    key: fsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsUser
  Job/bayplan-informer-certificate:
  - at: [spec, template, spec, securityContext]
    key: fsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsUser
  Job/bayplan-redis-credentials:
  - at: [spec, template, spec, securityContext]
    key: fsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsGroup
  - at: [spec, template, spec, securityContext]
    key: runAsUser
