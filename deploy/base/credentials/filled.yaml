# Shipped empty and filled in the cluster, so Flux must never write the empty one back.
apiVersion: v1
kind: Secret
metadata:
  name: any
  annotations:
    kustomize.toolkit.fluxcd.io/ssa: IfNotPresent
