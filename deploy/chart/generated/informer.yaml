# Written by `make chart` from deploy/base/informer. Edit that, not this.
objects:
  ServiceAccount/bayplan-informer:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: bayplan-informer, namespace: bayplan-system}
  ServiceAccount/bayplan-informer-certificate:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
  Role/bayplan-informer:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-informer, namespace: bayplan-system}
    rules:
    - apiGroups: [coordination.k8s.io]
      resources: [leases]
      verbs: [list, watch, create, patch, delete]
  Role/bayplan-informer-certificate:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-informer-tls]
      resources: [secrets]
      verbs: [get, patch]
    - apiGroups: ['']
      resourceNames: [bayplan-ca]
      resources: [configmaps]
      verbs: [patch]
  ClusterRole/bayplan-informer:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-informer}
    rules:
    - apiGroups: ['']
      resources: [nodes, pods, persistentvolumeclaims]
      verbs: [list, watch]
    - apiGroups: [slo.koordinator.sh]
      resources: [nodeslos, nodemetrics]
      verbs: [list, watch]
    - apiGroups: [slo.koordinator.sh]
      resources: [nodemetrics/status]
      verbs: [patch]
    - apiGroups: [topology.node.k8s.io]
      resources: [noderesourcetopologies]
      verbs: [get, list, watch, create, update]
    - apiGroups: [scheduling.koordinator.sh]
      resources: [devices]
      verbs: [get, list, watch, create, update]
    - apiGroups: ['']
      resourceNames: ['bayplan:kubelet-reader']
      resources: [users]
      verbs: [impersonate]
    - apiGroups: [authentication.k8s.io]
      resources: [tokenreviews]
      verbs: [create]
    - apiGroups: [authorization.k8s.io]
      resources: [subjectaccessreviews]
      verbs: [create]
  ClusterRole/bayplan-kubelet-pages:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-kubelet-pages}
    rules:
    - apiGroups: ['']
      resources: [nodes/proxy]
      verbs: [get]
  RoleBinding/bayplan-informer:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-informer, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-informer}
    subjects:
    - {kind: ServiceAccount, name: bayplan-informer, namespace: bayplan-system}
  RoleBinding/bayplan-informer-certificate:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-informer-certificate}
    subjects:
    - {kind: ServiceAccount, name: bayplan-informer-certificate, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-informer:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-informer}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-informer}
    subjects:
    - {kind: ServiceAccount, name: bayplan-informer, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-kubelet-pages:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-kubelet-pages}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-kubelet-pages}
    subjects:
    - {apiGroup: rbac.authorization.k8s.io, kind: User, name: 'bayplan:kubelet-reader'}
  ConfigMap/bayplan-ca:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      annotations: {kustomize.toolkit.fluxcd.io/ssa: IfNotPresent}
      name: bayplan-ca
      namespace: bayplan-system
  Secret/bayplan-informer-tls:
    apiVersion: v1
    kind: Secret
    metadata:
      annotations: {kustomize.toolkit.fluxcd.io/ssa: IfNotPresent}
      name: bayplan-informer-tls
      namespace: bayplan-system
  Service/bayplan-informer:
    apiVersion: v1
    kind: Service
    metadata:
      labels: {app.kubernetes.io/name: bayplan-informer}
      name: bayplan-informer
      namespace: bayplan-system
    spec:
      ports:
      - {name: grpc, port: 7443, targetPort: grpc}
      selector: {app.kubernetes.io/name: bayplan-informer}
  Deployment/bayplan-informer:
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      labels: {app.kubernetes.io/name: bayplan-informer, app.kubernetes.io/part-of: bayplan}
      name: bayplan-informer
      namespace: bayplan-system
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer}
      strategy:
        rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
      template:
        metadata:
          annotations: {bayplan.dev/metrics-port: '21705', bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-informer, app.kubernetes.io/part-of: bayplan}
        spec:
          containers:
          - args: ['--listen-address=:7443', '--advertise-address=$(POD_IP):7443', '--http-address=:21705',
              --tls-cert-file=/etc/bayplan-tls/tls.crt, --tls-key-file=/etc/bayplan-tls/tls.key]
            env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            image: bayplan-informer
            livenessProbe:
              failureThreshold: 6
              httpGet: {path: /healthz, port: http}
              timeoutSeconds: 5
            name: main
            ports:
            - {containerPort: 7443, name: grpc}
            - {containerPort: 21705, name: http}
            readinessProbe:
              httpGet: {path: /readyz, port: http}
              periodSeconds: 3
              timeoutSeconds: 5
            resources:
              limits: {memory: 1Gi}
              requests: {cpu: 100m, memory: 128Mi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
              readOnlyRootFilesystem: true
            startupProbe:
              failureThreshold: 150
              httpGet: {path: /healthz, port: http}
              periodSeconds: 2
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
            - {mountPath: /etc/bayplan-tls, name: tls, readOnly: true}
          enableServiceLinks: false
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: bayplan-cluster-service
          securityContext:
            fsGroup: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: bayplan-informer
          topologySpreadConstraints:
          - labelSelector:
              matchLabels: {app.kubernetes.io/name: bayplan-informer}
            maxSkew: 1
            topologyKey: kubernetes.io/hostname
            whenUnsatisfiable: ScheduleAnyway
          volumes:
          - name: tls
            secret:
              defaultMode: 288
              items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              secretName: bayplan-informer-tls
  PodDisruptionBudget/bayplan-informer:
    apiVersion: policy/v1
    kind: PodDisruptionBudget
    metadata: {name: bayplan-informer, namespace: bayplan-system}
    spec:
      maxUnavailable: 1
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer}
      unhealthyPodEvictionPolicy: AlwaysAllow
  ValidatingAdmissionPolicy/bayplan-kubelet-pages:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-kubelet-pages}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username == ''bayplan:kubelet-reader''', name: is-the-informer}
      matchConstraints:
        resourceRules:
        - apiGroups: ['']
          apiVersions: [v1]
          operations: [CONNECT]
          resources: [nodes/proxy]
      validations:
      - {expression: '!request.name.contains('':'') && object.?path.orValue('''') in [''/pods/'', ''/configz'',
          ''/stats/summary'']', message: 'the informer may read only kubelet''s pods, configuration and
          statistics', reason: Forbidden}
  ValidatingAdmissionPolicyBinding/bayplan-kubelet-pages:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-kubelet-pages}
    spec:
      policyName: bayplan-kubelet-pages
      validationActions: [Deny]
  Job/bayplan-informer-certificate:
    apiVersion: batch/v1
    kind: Job
    metadata:
      labels: {app.kubernetes.io/name: bayplan-informer-certificate, app.kubernetes.io/part-of: bayplan}
      name: bayplan-informer-certificate
      namespace: bayplan-system
    spec:
      template:
        metadata:
          annotations: {bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-informer-certificate, app.kubernetes.io/part-of: bayplan}
        spec:
          containers:
          - args: [--certificate-for=bayplan-informer, --ca-config-map=bayplan-ca]
            command: [/opt/bayplan/bin/python, -m, bayplan.informer.provision]
            image: bayplan-informer
            name: main
            resources:
              limits: {memory: 192Mi}
              requests: {cpu: 50m, memory: 96Mi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
              readOnlyRootFilesystem: true
            terminationMessagePolicy: FallbackToLogsOnError
          enableServiceLinks: false
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: bayplan-cluster-service
          restartPolicy: OnFailure
          securityContext:
            fsGroup: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: bayplan-informer-certificate
  NetworkPolicy/bayplan-informer:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-informer, namespace: bayplan-system}
    spec:
      egress:
      - ports:
        - {port: 53, protocol: UDP}
        - {port: 53}
      - ports:
        - {port: 443}
        - {port: 6443}
        - {port: 8443}
        - {port: 16443}
      ingress:
      - ports:
        - {port: 7443}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer}
      policyTypes: [Ingress, Egress]
  NetworkPolicy/bayplan-informer-certificate:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
    spec:
      egress:
      - ports:
        - {port: 443}
        - {port: 6443}
        - {port: 8443}
        - {port: 16443}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer-certificate}
      policyTypes: [Egress]
edits: {}
