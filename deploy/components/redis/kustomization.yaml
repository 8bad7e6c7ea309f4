# A Redis in the cluster, in which the informer keeps the nodes' reports.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [server]
components: [../redis-client]
