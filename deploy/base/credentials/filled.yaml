# Shipped empty and filled in the cluster, so Flux and Argo CD must never write the empty one back.
apiVersion: v1
kind: Secret
metadata:
  name: any
  annotations:
    kustomize.toolkit.fluxcd.io/ssa: IfNotPresent
    argocd.argoproj.io/sync-options: Replace=false
