# What the Deployments and Jobs share: they meet the "restricted" Pod Security Standard.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target: {kind: Deployment|Job}
