# Written by `make chart` from deploy/base/podresources. Edit that, not this.
objects:
  ServiceAccount/bayplan-podresources:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: bayplan-podresources, namespace: bayplan-system}
  ClusterRole/bayplan-podresources:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-podresources}
    rules:
    - apiGroups: [authentication.k8s.io]
      resources: [nodes]
      verbs: ['impersonate:associated-node']
    - apiGroups: ['']
      resources: [pods]
      verbs: ['impersonate-on:associated-node:list', 'impersonate-on:associated-node:watch']
    - apiGroups: [resource.k8s.io]
      resources: [resourceclaims]
      verbs: ['impersonate-on:associated-node:get']
    - apiGroups: [authentication.k8s.io]
      resources: [tokenreviews]
      verbs: [create]
    - apiGroups: [authorization.k8s.io]
      resources: [subjectaccessreviews]
      verbs: [create]
  ClusterRoleBinding/bayplan-podresources:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-podresources}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-podresources}
    subjects:
    - {kind: ServiceAccount, name: bayplan-podresources, namespace: bayplan-system}
  DaemonSet/bayplan-podresources:
    apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      labels: {app.kubernetes.io/name: bayplan-podresources, app.kubernetes.io/part-of: bayplan}
      name: bayplan-podresources
      namespace: bayplan-system
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-podresources}
      template:
        metadata:
          annotations: {bayplan.dev/metrics-port: '21704', bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-podresources, app.kubernetes.io/part-of: bayplan}
        spec:
          containers:
          - args: ['--http-address=[$(HTTP_HOST)]:21704', --sysroot=/host]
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
            image: bayplan-podresources
            livenessProbe:
              failureThreshold: 6
              httpGet: {host: 127.0.0.1, path: /healthz, port: 21704}
              timeoutSeconds: 5
            name: main
            readinessProbe:
              httpGet: {host: 127.0.0.1, path: /readyz, port: 21704}
              timeoutSeconds: 5
            resources:
              limits: {memory: 256Mi}
              requests: {cpu: 20m, memory: 80Mi}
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
            - {mountPath: /tmp, name: tmp}
            - {mountPath: /var/lib/kubelet/pod-resources, name: pod-resources, readOnly: true}
            - {mountPath: /var/lib/kubelet/device-plugins, name: device-plugins, readOnly: true}
            - {mountPath: /host/sys/fs/cgroup, name: cgroups, readOnly: true, recursiveReadOnly: IfPossible}
            - {mountPath: /host/sys/devices, name: sys-devices, readOnly: true}
            - {mountPath: /host/proc/cpuinfo, name: cpuinfo, readOnly: true}
            - {mountPath: /host/proc/meminfo, name: meminfo, readOnly: true}
            - {mountPath: /run/bayplan, name: run}
          dnsPolicy: ClusterFirstWithHostNet
          enableServiceLinks: false
          hostNetwork: true
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: system-node-critical
          securityContext:
            runAsUser: 0
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: bayplan-podresources
          tolerations:
          - {operator: Exists}
          volumes:
          - emptyDir: {medium: Memory, sizeLimit: 1Mi}
            name: tmp
          - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
            name: pod-resources
          - hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
            name: device-plugins
          - hostPath: {path: /sys/fs/cgroup, type: Directory}
            name: cgroups
          - hostPath: {path: /sys/devices, type: Directory}
            name: sys-devices
          - hostPath: {path: /proc/cpuinfo, type: File}
            name: cpuinfo
          - hostPath: {path: /proc/meminfo, type: File}
            name: meminfo
          - hostPath: {path: /run/bayplan, type: DirectoryOrCreate}
            name: run
      updateStrategy:
        rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
edits: {}
