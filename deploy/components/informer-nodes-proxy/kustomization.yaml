# For Kubernetes 1.32 and older, where kubelet shows its pods and configuration to nothing narrower.
# This right also runs commands in every container of the cluster, and every node is sent the token.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ClusterRole, name: bayplan-kubelet-reader}
    patch: |-
      - op: add
        path: /rules/-
        value: {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
