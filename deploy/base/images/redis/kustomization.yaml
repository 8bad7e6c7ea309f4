apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [alias.yaml]
components: [../alias, ../../../images]
images:
  # CRI-O refuses a name that has no registry.
  - {name: redis, newName: docker.io/library/redis}
