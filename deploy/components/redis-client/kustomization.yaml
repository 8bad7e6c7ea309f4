# Connects whichever services are present to Redis. Alone, it is for a Redis of your own: see
# docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [network-policy.yaml]
configMapGenerator:
  - name: bayplan-redis
    namespace: bayplan-system
    literals:
      - node-url=redis://node@bayplan-redis.bayplan-system.svc
      - informer-url=redis://informer@bayplan-redis.bayplan-system.svc
patches:
  - path: node-services.yaml
    target: {kind: DaemonSet, name: bayplan-.*}
  - path: informer.yaml
    target: {kind: Deployment, name: bayplan-informer}
