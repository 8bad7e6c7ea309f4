# Written by `make chart` from deploy/components/network. Edit that, not this.
objects:
  ClusterRole/bayplan-dra-driver-claim-status:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-dra-driver-claim-status}
    rules:
    - apiGroups: [resource.k8s.io]
      resources: [resourceclaims/status]
      verbs: [patch]
    - apiGroups: [resource.k8s.io]
      resourceNames: [devices.bayplan.dev]
      resources: [resourceclaims/driver]
      verbs: ['associated-node:patch']
  ClusterRoleBinding/bayplan-dra-driver-claim-status:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-dra-driver-claim-status}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-dra-driver-claim-status}
    subjects:
    - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
edits:
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, metadata, annotations]
    key: kubectl.kubernetes.io/default-container
    value: main
  - at: [spec, template, spec, containers, securityContext]
    key: allowPrivilegeEscalation
    value: true
  - at: [spec, template, spec, containers, securityContext]
    key: privileged
    value: true
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /host/sys, name: sys, readOnly: false}
    - {mountPath: /host/run/nri, name: nri, readOnly: true}
    - {mountPath: /host/var/run/netns, mountPropagation: HostToContainer, name: netns, readOnly: true}
    - {mountPath: /run/bayplan/network, mountPropagation: Bidirectional, name: attachments}
    remove:
    - {mountPath: /host/sys, name: sys, readOnly: true, recursiveReadOnly: IfPossible}
  - at: [spec, template, spec]
    key: initContainers
    add:
    - args: [/run/nri/nri.sock, /run/bayplan/network]
      command: [/opt/bayplan/bin/python, -m, bayplan.node.nri.network_guard]
      image: bayplan-dra-driver
      name: guard
      resources:
        limits: {memory: 128Mi}
        requests: {cpu: 1m, memory: 32Mi}
      restartPolicy: Always
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
      - {mountPath: /run/nri, name: nri, readOnly: true}
      - {mountPath: /run/bayplan/network, mountPropagation: HostToContainer, name: attachments, readOnly: true}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - hostPath: {path: /run/nri, type: DirectoryOrCreate}
      name: nri
    - hostPath: {path: /var/run/netns, type: DirectoryOrCreate}
      name: netns
    - hostPath: {path: /run/bayplan/network, type: DirectoryOrCreate}
      name: attachments
    remove: []
  DaemonSet/bayplan-orm:
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /host/proc/irq, name: interrupts}
    remove: []
  - at: [spec, template, spec]
    key: volumes
    add:
    - hostPath: {path: /proc/irq, type: Directory}
      name: interrupts
    remove: []
