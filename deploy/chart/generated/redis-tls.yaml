# Written by `make chart` from deploy/components/redis-tls. Edit that, not this.
objects: {}
edits:
  ConfigMap/bayplan-redis:
  - at: [data]
    key: informer-url
    value: rediss://informer@bayplan-redis.$(POD_NAMESPACE).svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt
  - at: [data]
    key: node-url
    value: rediss://node@bayplan-redis.$(POD_NAMESPACE).svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt
  ConfigMap/bayplan-redis-server:
  - at: [data]
    key: tls.conf
    value: |
      include /etc/redis/redis.conf
      port 0
      tls-port 6379
      tls-cert-file /etc/redis-tls/tls.crt
      tls-key-file /etc/redis-tls/tls.key
      tls-auth-clients no
  Deployment/bayplan-redis:
  - at: [spec, template, spec, containers]
    key: command
    value: [redis-server, /etc/redis/tls.conf]
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /etc/redis-tls, name: tls, readOnly: true}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - name: tls
      secret:
        defaultMode: 288
        items:
        - {key: tls.crt, path: tls.crt}
        - {key: tls.key, path: tls.key}
        secretName: bayplan-redis-tls
    remove: []
