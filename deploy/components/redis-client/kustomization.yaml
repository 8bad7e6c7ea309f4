# Connects whichever services are present to Redis. Alone, it is for a Redis of your own: see
# docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [network-policy.yaml]
configMapGenerator:
  - name: bayplan-redis
    namespace: bayplan-system
    # The short name finds Redis in whichever namespace the pods are in.
    literals:
      - node-url=redis://node@bayplan-redis
      - informer-url=redis://informer@bayplan-redis
patches:
  - path: node-services.yaml
    target: {kind: DaemonSet, name: bayplan-.*}
  - path: informer.yaml
    target: {kind: Deployment, name: bayplan-informer}
