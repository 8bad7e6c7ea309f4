# TLS for the Redis in the cluster. List it after the redis component.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: bayplan-redis
    namespace: bayplan-system
    behavior: merge
    literals:
      - node-url=rediss://node@bayplan-redis.bayplan-system.svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt
      - informer-url=rediss://informer@bayplan-redis.bayplan-system.svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt
  - name: bayplan-redis-server
    namespace: bayplan-system
    behavior: merge
    files: [tls.conf]
patches:
  - path: server.yaml
