# What the Jobs that make credentials share, and the objects that they fill.
#
# A finished Job stays, so applying again changes nothing. A Job cannot be changed, so its name ends
# in a hash of its content: an upgrade makes a new Job, which finds nothing left to do.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: filled.yaml
    target: {kind: Secret}
  - path: filled.yaml
    target: {kind: ConfigMap, name: bayplan-ca|bayplan-redis-ca}
