# The kinds that the informer reads and writes, for a cluster that has neither Koordinator nor the
# topology-aware scheduler. They keep every field and check none. Never apply them over upstream's.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [definitions.yaml]
