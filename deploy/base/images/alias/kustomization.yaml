apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configurations: [fields.yaml]
patches:
  # A JSON patch makes kustomize remember the present name, which `images` does not.
  - target: {kind: APIService}
    patch: |-
      - {op: add, path: /spec, value: {}}
