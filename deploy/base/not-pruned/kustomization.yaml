# Pruning runs no clean-up, so Flux and Argo CD must leave a service that changes its node running,
# with its rights. deploy/uninstall removes it. The chart has hooks instead.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {name: .*}
    patch: |-
      apiVersion: v1
      kind: Any
      metadata:
        name: any
        annotations:
          kustomize.toolkit.fluxcd.io/prune: disabled
          argocd.argoproj.io/sync-options: Prune=false
