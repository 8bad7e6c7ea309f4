# What the device plugin and the DRA driver both need in order to find the inventory's devices.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: DaemonSet}
