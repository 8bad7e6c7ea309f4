# Written by `make chart` from deploy/base/orm. Edit that, not this.
objects:
  ServiceAccount/bayplan-orm:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: bayplan-orm, namespace: bayplan-system}
  Role/bayplan-orm-inventory:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-orm-inventory, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-inventory]
      resources: [configmaps]
      verbs: [list, watch]
    - apiGroups: ['']
      resources: [pods/status]
      verbs: [patch]
  ClusterRole/bayplan-orm:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-orm}
    rules:
    - apiGroups: [authentication.k8s.io]
      resources: [nodes]
      verbs: ['impersonate:associated-node']
    - apiGroups: ['']
      resources: [nodes]
      verbs: ['impersonate-on:associated-node:get', 'impersonate-on:associated-node:list', 'impersonate-on:associated-node:watch']
    - apiGroups: ['']
      resources: [pods]
      verbs: ['impersonate-on:associated-node:list', 'impersonate-on:associated-node:watch']
    - apiGroups: [resource.k8s.io]
      resources: [resourceclaims]
      verbs: ['impersonate-on:associated-node:get']
    - apiGroups: [resource.k8s.io]
      resources: [resourceslices]
      verbs: ['impersonate-on:associated-node:list', 'impersonate-on:associated-node:watch', 'impersonate-on:associated-node:create',
        'impersonate-on:associated-node:update', 'impersonate-on:associated-node:delete']
    - apiGroups: ['']
      resources: [pods/eviction]
      verbs: ['impersonate-on:associated-node:create']
    - apiGroups: ['']
      resources: [pods/status]
      verbs: ['impersonate-on:associated-node:patch']
    - apiGroups: [resource.k8s.io]
      resources: [deviceclasses]
      verbs: [get, create]
    - apiGroups: ['']
      resources: [events]
      verbs: [create]
    - apiGroups: [authentication.k8s.io]
      resources: [tokenreviews]
      verbs: [create]
    - apiGroups: [authorization.k8s.io]
      resources: [subjectaccessreviews]
      verbs: [create]
  RoleBinding/bayplan-orm-inventory:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-orm-inventory, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-orm-inventory}
    subjects:
    - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-orm:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-orm}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-orm}
    subjects:
    - {kind: ServiceAccount, name: bayplan-orm, namespace: bayplan-system}
  ValidatingAdmissionPolicy/bayplan-orm-own-class:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-orm-own-class}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username.matches(''^system:serviceaccount:[^:]+:bayplan-orm$'')',
        name: is-the-orm}
      matchConstraints:
        resourceRules:
        - apiGroups: [resource.k8s.io]
          apiVersions: ['*']
          operations: [CREATE]
          resources: [deviceclasses]
      validations:
      - {expression: 'object.metadata.name == ''cpus.bayplan.dev'' && variables.spec.all(field, field
          == ''selectors'') && variables.spec.selectors.map(s, s.cel.expression) == [''device.driver ==
          "cpus.bayplan.dev"'']', message: 'the ORM may only create the class cpus.bayplan.dev, which
          selects its own devices'}
      variables:
      - {expression: dyn(object).spec, name: spec}
  ValidatingAdmissionPolicyBinding/bayplan-orm-own-class:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-orm-own-class}
    spec:
      policyName: bayplan-orm-own-class
      validationActions: [Deny]
  DaemonSet/bayplan-orm:
    apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      labels: {app.kubernetes.io/name: bayplan-orm, app.kubernetes.io/part-of: bayplan}
      name: bayplan-orm
      namespace: bayplan-system
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-orm}
      template:
        metadata:
          annotations: {bayplan.dev/metrics-port: '21703', bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-orm, app.kubernetes.io/part-of: bayplan}
        spec:
          containers:
          - args: ['--http-address=[$(HTTP_HOST)]:21703', --sysroot=/host, --config=/etc/bayplan/inventory.yaml]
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
            image: bayplan-orm
            livenessProbe:
              failureThreshold: 6
              httpGet: {host: 127.0.0.1, path: /healthz, port: 21703}
              timeoutSeconds: 5
            name: main
            readinessProbe:
              httpGet: {host: 127.0.0.1, path: /readyz, port: 21703}
              timeoutSeconds: 5
            resources:
              limits: {memory: 256Mi}
              requests: {cpu: 100m, memory: 80Mi}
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
            - {mountPath: /etc/bayplan, name: inventory, readOnly: true}
            - {mountPath: /host/run/nri, name: nri, readOnly: true}
            - {mountPath: /host/sys/fs/cgroup, name: cgroups}
            - {mountPath: /host/run/systemd, name: systemd}
            - {mountPath: /host/sys, name: sys, readOnly: true, recursiveReadOnly: IfPossible}
            - {mountPath: /host/proc/cpuinfo, name: cpuinfo, readOnly: true}
            - {mountPath: /host/proc/meminfo, name: meminfo, readOnly: true}
            - {mountPath: /var/lib/kubelet/pod-resources, name: pod-resources, readOnly: true}
            - {mountPath: /var/lib/kubelet/device-plugins, name: device-plugins, readOnly: true}
            - {mountPath: /var/lib/kubelet/plugins_registry, name: registry}
            - {mountPath: /var/lib/kubelet/plugins/cpus.bayplan.dev, name: endpoint}
            - {mountPath: /host/var/run/cdi, name: cdi}
            - {mountPath: /var/lib/bayplan, name: state}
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
          serviceAccountName: bayplan-orm
          tolerations:
          - {operator: Exists}
          volumes:
          - emptyDir: {medium: Memory, sizeLimit: 1Mi}
            name: tmp
          - configMap: {name: bayplan-inventory}
            name: inventory
          - hostPath: {path: /run/nri, type: DirectoryOrCreate}
            name: nri
          - hostPath: {path: /sys/fs/cgroup, type: Directory}
            name: cgroups
          - hostPath: {path: /run/systemd, type: DirectoryOrCreate}
            name: systemd
          - hostPath: {path: /sys, type: Directory}
            name: sys
          - hostPath: {path: /proc/cpuinfo, type: File}
            name: cpuinfo
          - hostPath: {path: /proc/meminfo, type: File}
            name: meminfo
          - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
            name: pod-resources
          - hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
            name: device-plugins
          - hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
            name: registry
          - hostPath: {path: /var/lib/kubelet/plugins/cpus.bayplan.dev, type: DirectoryOrCreate}
            name: endpoint
          - hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
            name: cdi
          - hostPath: {path: /var/lib/bayplan, type: DirectoryOrCreate}
            name: state
          - hostPath: {path: /run/bayplan, type: DirectoryOrCreate}
            name: run
      updateStrategy:
        rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
edits: {}
