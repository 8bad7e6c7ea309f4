# For Kubernetes 1.35 and older, which cannot let a service act as its own node alone.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [../../base/before-1.36]
patches:
  - target: {kind: DaemonSet, name: bayplan-.*}
    patch: |-
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: any
      spec:
        template:
          spec:
            containers:
              - name: main
                env:
                  - {name: BAYPLAN_ACT_AS_NODE, value: "false"}
