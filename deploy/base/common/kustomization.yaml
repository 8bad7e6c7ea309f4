apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - cli-rbac.yaml
  - network-policy.yaml
  - own-pod-policy.yaml
  - priority-class.yaml
  - quota.yaml
  - ../../inventory
configurations: [namespace-fields.yaml]
