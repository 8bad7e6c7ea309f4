# Scales the informer by its CPU use. It needs Redis and metrics-server.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml]
