# Written by `make chart` from deploy/base/device-plugin. Edit that, not this.
objects:
  ServiceAccount/bayplan-device-plugin:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: bayplan-device-plugin, namespace: bayplan-system}
  Role/bayplan-device-plugin-evictions:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-device-plugin-evictions, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-device-plugin-evictions]
      resources: [configmaps]
      verbs: [get, patch]
  Role/bayplan-device-plugin-inventory:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-device-plugin-inventory, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-inventory]
      resources: [configmaps]
      verbs: [list, watch]
    - apiGroups: ['']
      resources: [pods/status]
      verbs: [patch]
  ClusterRole/bayplan-device-plugin:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-device-plugin}
    rules:
    - apiGroups: [authentication.k8s.io]
      resources: [nodes]
      verbs: ['impersonate:associated-node']
    - apiGroups: ['']
      resources: [nodes, pods]
      verbs: ['impersonate-on:associated-node:list', 'impersonate-on:associated-node:watch']
    - apiGroups: ['']
      resources: [pods/eviction]
      verbs: ['impersonate-on:associated-node:create']
    - apiGroups: ['']
      resources: [events]
      verbs: [create]
    - apiGroups: [multitenancy.acn.azure.com]
      resources: [nodeinfo]
      verbs: [list, watch]
    - apiGroups: [authentication.k8s.io]
      resources: [tokenreviews]
      verbs: [create]
    - apiGroups: [authorization.k8s.io]
      resources: [subjectaccessreviews]
      verbs: [create]
  RoleBinding/bayplan-device-plugin-evictions:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-device-plugin-evictions, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-device-plugin-evictions}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
  RoleBinding/bayplan-device-plugin-inventory:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-device-plugin-inventory, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-device-plugin-inventory}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-device-plugin:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-device-plugin}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-device-plugin}
    subjects:
    - {kind: ServiceAccount, name: bayplan-device-plugin, namespace: bayplan-system}
  ConfigMap/bayplan-device-plugin-evictions:
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: bayplan-device-plugin-evictions, namespace: bayplan-system}
  DaemonSet/bayplan-device-plugin:
    apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      labels: {app.kubernetes.io/name: bayplan-device-plugin, app.kubernetes.io/part-of: bayplan}
      name: bayplan-device-plugin
      namespace: bayplan-system
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-device-plugin}
      template:
        metadata:
          annotations: {bayplan.dev/metrics-port: '21701', bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-device-plugin, app.kubernetes.io/part-of: bayplan}
        spec:
          containers:
          - args: ['--http-address=[$(HTTP_HOST)]:21701', --sysroot=/host, --config=/etc/bayplan/inventory.yaml]
            env:
            - name: BAYPLAN_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: BAYPLAN_ACT_AS_NODE, value: 'true'}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: BAYPLAN_OWN_POD, value: $(POD_NAMESPACE)/$(POD_NAME)}
            - {name: BAYPLAN_KUBELET_DIR, value: /var/lib/kubelet}
            - {name: BAYPLAN_READY_FILE, value: /tmp/ready}
            - {name: HTTP_HOST, value: 127.0.0.1}
            image: bayplan-device-plugin
            livenessProbe:
              failureThreshold: 6
              httpGet: {host: 127.0.0.1, path: /healthz, port: 21701}
              timeoutSeconds: 5
            name: main
            readinessProbe:
              httpGet: {host: 127.0.0.1, path: /readyz, port: 21701}
              timeoutSeconds: 5
            resources:
              limits: {memory: 256Mi}
              requests: {cpu: 10m, memory: 80Mi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
              readOnlyRootFilesystem: true
            startupProbe:
              exec:
                command: [/bin/sh, -c, test -e /tmp/ready]
              failureThreshold: 150
              periodSeconds: 2
              timeoutSeconds: 5
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
            - {mountPath: /etc/bayplan, name: inventory, readOnly: true}
            - {mountPath: /host/dev, name: dev, readOnly: true, recursiveReadOnly: IfPossible}
            - {mountPath: /host/sys, name: sys, readOnly: true, recursiveReadOnly: IfPossible}
            - {mountPath: /host/sys/fs/cgroup, name: cgroups, readOnly: true, recursiveReadOnly: IfPossible}
            - {mountPath: /host/etc/cdi, name: static-cdi, readOnly: true}
            - {mountPath: /host/var/run/cdi, name: cdi}
            - {mountPath: /var/lib/bayplan, name: state}
            - {mountPath: /tmp, name: tmp}
            - {mountPath: /var/lib/kubelet/device-plugins, name: device-plugins}
            - {mountPath: /var/lib/kubelet/pod-resources, name: pod-resources, readOnly: true}
            - {mountPath: /host/var/run/k8s.cni.cncf.io/devinfo/dp, name: device-info}
            - {mountPath: /run/bayplan/device-plugin, name: run}
            - {mountPath: /run/bayplan/orm, name: orm, readOnly: true}
          dnsPolicy: ClusterFirstWithHostNet
          enableServiceLinks: false
          hostNetwork: true
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: system-node-critical
          securityContext:
            runAsUser: 0
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: bayplan-device-plugin
          tolerations:
          - {operator: Exists}
          volumes:
          - configMap: {name: bayplan-inventory}
            name: inventory
          - hostPath: {path: /dev, type: Directory}
            name: dev
          - hostPath: {path: /sys, type: Directory}
            name: sys
          - hostPath: {path: /sys/fs/cgroup, type: Directory}
            name: cgroups
          - hostPath: {path: /etc/cdi, type: DirectoryOrCreate}
            name: static-cdi
          - hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
            name: cdi
          - hostPath: {path: /var/lib/bayplan, type: DirectoryOrCreate}
            name: state
          - emptyDir: {medium: Memory, sizeLimit: 1Mi}
            name: tmp
          - hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
            name: device-plugins
          - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
            name: pod-resources
          - hostPath: {path: /var/run/k8s.cni.cncf.io/devinfo/dp, type: DirectoryOrCreate}
            name: device-info
          - hostPath: {path: /run/bayplan/device-plugin, type: DirectoryOrCreate}
            name: run
          - hostPath: {path: /run/bayplan/orm, type: DirectoryOrCreate}
            name: orm
      updateStrategy:
        rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
edits: {}
