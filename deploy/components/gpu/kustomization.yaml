# For an inventory with GPUs: lets the device services read NVML, measure each container's use of a
# card, and hold it to its share.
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
            # Drivers tell use by process. The node's first process also leads to NVIDIA's library,
            # wherever the node keeps it.
            hostPID: true
            containers:
              - name: main
                # Kubernetes lets no other container open a card that it does not hold.
                securityContext: {privileged: true, allowPrivilegeEscalation: true}
  - target: {kind: DaemonSet, name: bayplan-dra-driver}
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
                  # To set a driver's limit on a container's cgroup before its program runs.
                  - {name: BAYPLAN_NODE_ROOT, value: /proc/1/root}
