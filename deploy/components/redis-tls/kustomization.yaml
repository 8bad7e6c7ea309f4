# TLS for the Redis in the cluster. List it after the redis component.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: bayplan-redis
    namespace: bayplan-system
    behavior: merge
    # The certificate has the long name. The services fill in the variable.
    literals:
      - node-url=rediss://node@bayplan-redis.$(POD_NAMESPACE).svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt
      - informer-url=rediss://informer@bayplan-redis.$(POD_NAMESPACE).svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt
  - name: bayplan-redis-server
    namespace: bayplan-system
    behavior: merge
    files: [tls.conf]
patches:
  - path: server.yaml
