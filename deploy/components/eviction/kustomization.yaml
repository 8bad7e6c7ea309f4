# Lets `onLoss: evict` and `onRefusal: evict` remove pods. See docs/eviction.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml]
