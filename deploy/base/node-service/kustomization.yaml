# What the four node services share. Each one's daemonset.yaml holds only what is its own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: DaemonSet}
