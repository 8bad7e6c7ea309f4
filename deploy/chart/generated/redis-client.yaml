# Written by `make chart` from deploy/components/redis-client. Edit that, not this.
objects:
  ConfigMap/bayplan-redis:
    apiVersion: v1
    data: {informer-url: 'rediss://informer@bayplan-redis.$(POD_NAMESPACE).svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt'}
    kind: ConfigMap
    metadata: {name: bayplan-redis, namespace: bayplan-system}
  NetworkPolicy/bayplan-informer-to-redis:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-informer-to-redis, namespace: bayplan-system}
    spec:
      egress:
      - ports:
        - {port: 6379}
        - {port: 6380}
        - {port: 26379}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer}
      policyTypes: [Egress]
edits:
  Deployment/bayplan-informer:
  - at: [spec, strategy, rollingUpdate]
    key: maxSurge
    value: 1
  - at: [spec, strategy, rollingUpdate]
    key: maxUnavailable
    value: 0
  - at: [spec, template, spec, containers]
    key: env
    add:
    - name: BAYPLAN_REDIS_URL
      valueFrom:
        configMapKeyRef: {key: informer-url, name: bayplan-redis}
    - {name: BAYPLAN_REDIS_PASSWORD_FILE, value: /etc/bayplan-redis/password}
    remove: []
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /etc/bayplan-redis, name: redis, readOnly: true}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - name: redis
      projected:
        defaultMode: 288
        sources:
        - secret:
            items:
            - {key: password, path: password}
            name: bayplan-redis-informer
        - configMap: {name: bayplan-redis-ca, optional: true}
    remove: []
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec, containers]
    key: args
    add: ['--informer-address=bayplan-informer.$(POD_NAMESPACE).svc:7443', --informer-ca-file=/etc/bayplan-informer/ca.crt,
      --informer-token-file=/etc/bayplan-informer/token]
    remove: []
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /etc/bayplan-informer, name: informer, readOnly: true}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - name: informer
      projected:
        defaultMode: 288
        sources:
        - serviceAccountToken: {audience: bayplan-informer, expirationSeconds: 7200, path: token}
        - configMap: {name: bayplan-ca, optional: true}
    remove: []
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers]
    key: args
    add: ['--informer-address=bayplan-informer.$(POD_NAMESPACE).svc:7443', --informer-ca-file=/etc/bayplan-informer/ca.crt,
      --informer-token-file=/etc/bayplan-informer/token]
    remove: []
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /etc/bayplan-informer, name: informer, readOnly: true}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - name: informer
      projected:
        defaultMode: 288
        sources:
        - serviceAccountToken: {audience: bayplan-informer, expirationSeconds: 7200, path: token}
        - configMap: {name: bayplan-ca, optional: true}
    remove: []
  DaemonSet/bayplan-orm:
  - at: [spec, template, spec, containers]
    key: args
    add: ['--informer-address=bayplan-informer.$(POD_NAMESPACE).svc:7443', --informer-ca-file=/etc/bayplan-informer/ca.crt,
      --informer-token-file=/etc/bayplan-informer/token]
    remove: []
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /etc/bayplan-informer, name: informer, readOnly: true}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - name: informer
      projected:
        defaultMode: 288
        sources:
        - serviceAccountToken: {audience: bayplan-informer, expirationSeconds: 7200, path: token}
        - configMap: {name: bayplan-ca, optional: true}
    remove: []
  DaemonSet/bayplan-podresources:
  - at: [spec, template, spec, containers]
    key: args
    add: ['--informer-address=bayplan-informer.$(POD_NAMESPACE).svc:7443', --informer-ca-file=/etc/bayplan-informer/ca.crt,
      --informer-token-file=/etc/bayplan-informer/token]
    remove: []
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /etc/bayplan-informer, name: informer, readOnly: true}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - name: informer
      projected:
        defaultMode: 288
        sources:
        - serviceAccountToken: {audience: bayplan-informer, expirationSeconds: 7200, path: token}
        - configMap: {name: bayplan-ca, optional: true}
    remove: []
