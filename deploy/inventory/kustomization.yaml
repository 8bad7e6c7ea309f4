apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: bayplan-inventory
    namespace: bayplan-system
    files: [inventory.yaml]
    # A name that changed with the content would restart the services.
    options: {disableNameSuffixHash: true}
