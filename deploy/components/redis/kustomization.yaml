# A Redis in the cluster, and whichever services are present connected to it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [server]
components: [../redis-client]
