# For an inventory whose health probes or sources open devices, as `nvml` does. Kubernetes lifts
# the runtime's device rules for privileged containers alone.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: bayplan-(device-plugin|dra-driver)}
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
                securityContext: {privileged: true, allowPrivilegeEscalation: true}
