# Connects the informer to Redis, and whichever node services are present to the informer. Alone, it
# is for a Redis of your own: see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [network-policy.yaml]
configMapGenerator:
  - name: bayplan-redis
    namespace: bayplan-system
    # The certificate has the long name. The informer fills in the variable.
    literals:
      - informer-url=rediss://informer@bayplan-redis.$(POD_NAMESPACE).svc?ssl_ca_certs=/etc/bayplan-redis/ca.crt
patches:
  - path: node-services.yaml
    target: {kind: DaemonSet, name: bayplan-.*}
  - path: informer.yaml
    target: {kind: Deployment, name: bayplan-informer}
