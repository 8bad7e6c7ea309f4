# For an inventory that moves interfaces into pods, makes or binds VFs, or steers interrupts.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [../../base/network]
patches:
  - target: {kind: DaemonSet, name: bayplan-dra-driver}
    patch: |-
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: any
      spec:
        template:
          metadata:
            annotations: {kubectl.kubernetes.io/default-container: main}
          spec:
            initContainers:
              # Holds back a pod that lacks its interface while the driver is dead or hung.
              - name: guard
                restartPolicy: Always
                command: [/opt/bayplan/bin/python, -m, bayplan.node.nri.network_guard]
                args: [/run/nri/nri.sock, /run/bayplan/network]
                resources:
                  requests: {cpu: 1m, memory: 32Mi}
                  limits: {memory: 128Mi}
                terminationMessagePolicy: FallbackToLogsOnError
                securityContext:
                  allowPrivilegeEscalation: false
                  capabilities: {drop: [ALL]}
                  readOnlyRootFilesystem: true
                volumeMounts:
                  - {name: nri, mountPath: /run/nri, readOnly: true}
                  - name: attachments
                    mountPath: /run/bayplan/network
                    readOnly: true
                    # Otherwise it would keep every namespace that was mounted as it started.
                    mountPropagation: HostToContainer
            containers:
              - name: main
                # A move needs NET_ADMIN and SYS_ADMIN. But only a privileged container's mounts
                # may outlive it, and one must: see `attachments` below.
                securityContext: {privileged: true, allowPrivilegeEscalation: true}
                volumeMounts:
                  # To make VFs and bind drivers.
                  - {name: sys, mountPath: /host/sys, readOnly: false, recursiveReadOnly: null}
                  # To hear of each pod's network namespace, and to enter it.
                  - {name: nri, mountPath: /host/run/nri, readOnly: true}
                  - name: netns
                    mountPath: /host/var/run/netns
                    readOnly: true
                    mountPropagation: HostToContainer
                  # Keeps a pod's namespace until its interfaces are back, even with no driver.
                  - name: attachments
                    mountPath: /run/bayplan/network
                    mountPropagation: Bidirectional
            volumes:
              - {name: nri, hostPath: {path: /run/nri, type: DirectoryOrCreate}}
              - {name: netns, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
              - {name: attachments, hostPath: {path: /run/bayplan/network, type: DirectoryOrCreate}}
  - target: {kind: DaemonSet, name: bayplan-dra-driver}
    patch: |-
      - op: copy
        from: /spec/template/spec/containers/0/image
        path: /spec/template/spec/initContainers/0/image
  - target: {kind: DaemonSet, name: bayplan-orm}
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
                # To steer interrupts, which takes no capability.
                volumeMounts: [{name: interrupts, mountPath: /host/proc/irq}]
            volumes: [{name: interrupts, hostPath: {path: /proc/irq, type: Directory}}]
