# Written by `make chart` from deploy/components/redis. Edit that, not this.
objects:
  ServiceAccount/bayplan-redis-credentials:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
  Role/bayplan-redis-credentials:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-redis-informer, bayplan-redis-tls]
      resources: [secrets]
      verbs: [get, patch]
    - apiGroups: ['']
      resourceNames: [bayplan-redis-ca]
      resources: [configmaps]
      verbs: [patch]
  RoleBinding/bayplan-redis-credentials:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-redis-credentials}
    subjects:
    - {kind: ServiceAccount, name: bayplan-redis-credentials, namespace: bayplan-system}
  ConfigMap/bayplan-redis-ca:
    apiVersion: v1
    kind: ConfigMap
    metadata:
      annotations: {kustomize.toolkit.fluxcd.io/ssa: IfNotPresent}
      name: bayplan-redis-ca
      namespace: bayplan-system
  ConfigMap/bayplan-redis-server:
    apiVersion: v1
    data:
      redis.conf: |
        # A cache: the informer refills it, so nothing is kept on disk.
        save ""
        appendonly no
        # Half the container's limit, which leaves room for buffers and fragmentation.
        maxmemory 256mb
        maxmemory-policy allkeys-lru
        maxmemory-clients 64mb

        port 0
        tls-port 6379
        tls-cert-file /etc/redis-tls/tls.crt
        tls-key-file /etc/redis-tls/tls.key
        tls-auth-clients no

        # The informer's user is in deployment.yaml, since its password comes from a Secret.
        user default off
    kind: ConfigMap
    metadata: {name: bayplan-redis-server, namespace: bayplan-system}
  Secret/bayplan-redis-informer:
    apiVersion: v1
    kind: Secret
    metadata:
      annotations: {kustomize.toolkit.fluxcd.io/ssa: IfNotPresent}
      name: bayplan-redis-informer
      namespace: bayplan-system
  Secret/bayplan-redis-tls:
    apiVersion: v1
    kind: Secret
    metadata:
      annotations: {kustomize.toolkit.fluxcd.io/ssa: IfNotPresent}
      name: bayplan-redis-tls
      namespace: bayplan-system
  Service/bayplan-redis:
    apiVersion: v1
    kind: Service
    metadata: {name: bayplan-redis, namespace: bayplan-system}
    spec:
      ports:
      - {name: redis, port: 6379, targetPort: redis}
      selector: {app.kubernetes.io/name: bayplan-redis}
  Deployment/bayplan-redis:
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      labels: {app.kubernetes.io/name: bayplan-redis, app.kubernetes.io/part-of: bayplan}
      name: bayplan-redis
      namespace: bayplan-system
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-redis}
      strategy: {type: Recreate}
      template:
        metadata:
          annotations: {bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-redis, app.kubernetes.io/part-of: bayplan}
        spec:
          automountServiceAccountToken: false
          containers:
          - args: [--user, informer, 'on', '#$(INFORMER_SHA256)', '~bayplan:*', '&bayplan:*', +@all, -@dangerous,
              -@admin]
            command: [redis-server, /etc/redis/redis.conf]
            env:
            - name: INFORMER_SHA256
              valueFrom:
                secretKeyRef: {key: sha256, name: bayplan-redis-informer}
            image: docker.io/library/redis:7.2
            livenessProbe:
              failureThreshold: 6
              tcpSocket: {port: redis}
            name: main
            ports:
            - {containerPort: 6379, name: redis}
            readinessProbe:
              periodSeconds: 3
              tcpSocket: {port: redis}
            resources:
              limits: {memory: 512Mi}
              requests: {cpu: 50m, memory: 64Mi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
              readOnlyRootFilesystem: true
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
            - {mountPath: /etc/redis, name: config, readOnly: true}
            - {mountPath: /etc/redis-tls, name: tls, readOnly: true}
          enableServiceLinks: false
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: bayplan-cluster-service
          securityContext:
            fsGroup: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
          volumes:
          - configMap: {name: bayplan-redis-server}
            name: config
          - name: tls
            secret:
              defaultMode: 288
              items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              secretName: bayplan-redis-tls
  Job/bayplan-redis-credentials:
    apiVersion: batch/v1
    kind: Job
    metadata:
      labels: {app.kubernetes.io/name: bayplan-redis-credentials, app.kubernetes.io/part-of: bayplan}
      name: bayplan-redis-credentials
      namespace: bayplan-system
    spec:
      template:
        metadata:
          annotations: {bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-redis-credentials, app.kubernetes.io/part-of: bayplan}
        spec:
          containers:
          - args: [--password-in=bayplan-redis-informer, --certificate-for=bayplan-redis, --ca-config-map=bayplan-redis-ca]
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
          serviceAccountName: bayplan-redis-credentials
  NetworkPolicy/bayplan-redis:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-redis, namespace: bayplan-system}
    spec:
      ingress:
      - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: bayplan-informer}
        ports:
        - {port: 6379}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-redis}
      policyTypes: [Ingress]
  NetworkPolicy/bayplan-redis-credentials:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
    spec:
      egress:
      - ports:
        - {port: 443}
        - {port: 6443}
        - {port: 8443}
        - {port: 16443}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-redis-credentials}
      policyTypes: [Egress]
edits: {}
