# Written by `make chart` from deploy/base/dra-driver. Edit that, not this.
objects:
  ServiceAccount/bayplan-dra-driver:
    apiVersion: v1
    kind: ServiceAccount
    metadata: {name: bayplan-dra-driver, namespace: bayplan-system}
  Role/bayplan-dra-driver-evictions:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-dra-driver-evictions, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-dra-driver-evictions]
      resources: [configmaps]
      verbs: [get, patch]
  Role/bayplan-dra-driver-inventory:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: Role
    metadata: {name: bayplan-dra-driver-inventory, namespace: bayplan-system}
    rules:
    - apiGroups: ['']
      resourceNames: [bayplan-inventory]
      resources: [configmaps]
      verbs: [list, watch]
    - apiGroups: ['']
      resources: [pods/status]
      verbs: [patch]
  ClusterRole/bayplan-dra-driver:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: bayplan-dra-driver}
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
      verbs: [get, list, create, patch]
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
  RoleBinding/bayplan-dra-driver-evictions:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-dra-driver-evictions, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-dra-driver-evictions}
    subjects:
    - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
  RoleBinding/bayplan-dra-driver-inventory:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: RoleBinding
    metadata: {name: bayplan-dra-driver-inventory, namespace: bayplan-system}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-dra-driver-inventory}
    subjects:
    - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
  ClusterRoleBinding/bayplan-dra-driver:
    apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: bayplan-dra-driver}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-dra-driver}
    subjects:
    - {kind: ServiceAccount, name: bayplan-dra-driver, namespace: bayplan-system}
  ConfigMap/bayplan-dra-driver-evictions:
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: bayplan-dra-driver-evictions, namespace: bayplan-system}
  ValidatingAdmissionPolicy/bayplan-dra-driver-canonical-classes:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-dra-driver-canonical-classes}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username.matches(''^system:serviceaccount:[^:]+:bayplan-dra-driver$'')',
        name: is-the-driver}
      matchConstraints:
        resourceRules:
        - apiGroups: [resource.k8s.io]
          apiVersions: ['*']
          operations: [CREATE, UPDATE]
          resources: [deviceclasses]
      validations:
      - {expression: 'oldObject != null || variables.spec.all(field, field == ''selectors'')', message: the
          driver's DeviceClasses may hold nothing but the canonical selector}
      - {expression: 'oldObject != null || (size(variables.selectors) == 1 && variables.selectors[0].matches(r''^device\.driver
          == "[a-z0-9.-]+" && device\.attributes\["[a-z0-9.-]+"\]\.resource == "[A-Za-z0-9./_-]+"$'')
          && variables.selectors[0].split(''"'')[1] == variables.selectors[0].split(''"'')[3])', message: 'the
          driver''s DeviceClasses must have the canonical selector alone: device.driver == "DRIVER" &&
          device.attributes["DRIVER"].resource == "RESOURCE"'}
      - expression: |-
          oldObject == null || [[dyn(object), dyn(oldObject)], [dyn(oldObject), dyn(object)]].all(pair,

            pair[0].spec.all(f, f == 'extendedResourceName' || (f in pair[1].spec && pair[0].spec[f] == pair[1].spec[f]))
            && ['annotations', 'finalizers', 'ownerReferences'].all(f,
              !(f in pair[0].metadata) || (f in pair[1].metadata && pair[0].metadata[f] == pair[1].metadata[f]))
            && (!has(pair[0].metadata.labels) || pair[0].metadata.labels.all(k, k == variables.label
              || (has(pair[1].metadata.labels) && k in pair[1].metadata.labels && pair[0].metadata.labels[k] == pair[1].metadata.labels[k]))))
        message: the driver may change nothing in a DeviceClass but its extendedResourceName
      - {expression: 'oldObject == null || !has(dyn(oldObject).spec.extendedResourceName) || variables.label
          in oldObject.metadata.?labels.orValue({})', message: the driver may not change an extendedResourceName
          that someone else set}
      - {expression: 'variables.name == '''' || (variables.selectsName && variables.label in object.metadata.?labels.orValue({}))',
        message: 'the driver may give a DeviceClass only the name of the resource that it selects, together
          with the label bayplan.dev/extended-resource'}
      variables:
      - {expression: dyn(object).spec, name: spec}
      - {expression: 'has(variables.spec.selectors) ? variables.spec.selectors.map(s, s.cel.expression)
          : []', name: selectors}
      - {expression: 'has(variables.spec.extendedResourceName) ? variables.spec.extendedResourceName :
          ''''', name: name}
      - {expression: '''bayplan.dev/extended-resource''', name: label}
      - expression: |-
          variables.selectors.exists(s,

            s.matches(r'^device\.driver == "devices\.bayplan\.dev" && device\.attributes\["devices\.bayplan\.dev"\]\.resource == "[A-Za-z0-9./_-]+"$')
            && (s.split('"')[5] == variables.name
              || (size(variables.name) > 64 && s.split('"')[5].startsWith(variables.name.substring(0, 55)))))
        name: selectsName
  ValidatingAdmissionPolicy/bayplan-dra-driver-inventory-names:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: bayplan-dra-driver-inventory-names}
    spec:
      failurePolicy: Fail
      matchConditions:
      - {expression: 'request.userInfo.username.matches(''^system:serviceaccount:[^:]+:bayplan-dra-driver$'')',
        name: is-the-driver}
      - {expression: has(dyn(object).spec.extendedResourceName), name: has-a-name}
      matchConstraints:
        objectSelector:
          matchExpressions:
          - {key: bayplan.dev/extended-resource, operator: Exists}
        resourceRules:
        - apiGroups: [resource.k8s.io]
          apiVersions: ['*']
          operations: [CREATE, UPDATE]
          resources: [deviceclasses]
      paramKind: {apiVersion: v1, kind: ConfigMap}
      validations:
      - {expression: 'has(params.data) && params.data.exists(k, params.data[k].matches(variables.entry)
          || (params.data[k].contains(''shares'') && params.data[k].matches(variables.shared)))', messageExpression: '''the
          ConfigMap '' + params.metadata.name + '' has no resource named '' + variables.name'}
      variables:
      - {expression: dyn(object).spec.extendedResourceName, name: name}
      - {expression: 'r''(?m)^([^#\n]*[\s{,])?["\x27]?name["\x27]?\s*:\s*["\x27]?''', name: key}
      - {expression: 'r''(["\x27,}\s]|$)''', name: end}
      - {expression: 'variables.key + variables.name.replace(''.'', ''[.]'') + variables.end', name: entry}
      - {expression: 'variables.name.matches(''-[0-9]+[gm]i$'') ? variables.key + variables.name.substring(0,
          variables.name.lastIndexOf(''-'')).replace(''.'', ''[.]'') + variables.end : variables.entry',
        name: shared}
  ValidatingAdmissionPolicyBinding/bayplan-dra-driver-canonical-classes:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-dra-driver-canonical-classes}
    spec:
      policyName: bayplan-dra-driver-canonical-classes
      validationActions: [Deny]
  ValidatingAdmissionPolicyBinding/bayplan-dra-driver-inventory-names:
    apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: bayplan-dra-driver-inventory-names}
    spec:
      paramRef: {name: bayplan-inventory, namespace: bayplan-system, parameterNotFoundAction: Deny}
      policyName: bayplan-dra-driver-inventory-names
      validationActions: [Deny]
  DaemonSet/bayplan-dra-driver:
    apiVersion: apps/v1
    kind: DaemonSet
    metadata:
      labels: {app.kubernetes.io/name: bayplan-dra-driver, app.kubernetes.io/part-of: bayplan}
      name: bayplan-dra-driver
      namespace: bayplan-system
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-dra-driver}
      template:
        metadata:
          annotations: {bayplan.dev/metrics-port: '21702', bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-dra-driver, app.kubernetes.io/part-of: bayplan}
        spec:
          containers:
          - args: ['--http-address=[$(HTTP_HOST)]:21702', --sysroot=/host, --config=/etc/bayplan/inventory.yaml,
              --cdi-root=/host/var/run/cdi, --instance-id=$(POD_UID)]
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
            - name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
            image: bayplan-dra-driver
            livenessProbe:
              failureThreshold: 6
              httpGet: {host: 127.0.0.1, path: /healthz, port: 21702}
              timeoutSeconds: 5
            name: main
            readinessProbe:
              httpGet: {host: 127.0.0.1, path: /readyz, port: 21702}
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
            - {mountPath: /var/lib/kubelet/plugins_registry, name: registry}
            - {mountPath: /var/lib/kubelet/plugins/devices.bayplan.dev, name: endpoint}
            - {mountPath: /var/lib/kubelet/device-plugins, name: device-plugins, readOnly: true}
            - {mountPath: /var/lib/kubelet/pod-resources, name: pod-resources, readOnly: true}
            - {mountPath: /host/var/run/k8s.cni.cncf.io/devinfo/dp, name: device-info}
            - {mountPath: /run/bayplan/dra-driver, name: run}
          dnsPolicy: ClusterFirstWithHostNet
          enableServiceLinks: false
          hostNetwork: true
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: system-node-critical
          securityContext:
            runAsUser: 0
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: RuntimeDefault}
          serviceAccountName: bayplan-dra-driver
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
          - hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
            name: registry
          - hostPath: {path: /var/lib/kubelet/plugins/devices.bayplan.dev, type: DirectoryOrCreate}
            name: endpoint
          - hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
            name: device-plugins
          - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
            name: pod-resources
          - hostPath: {path: /var/run/k8s.cni.cncf.io/devinfo/dp, type: DirectoryOrCreate}
            name: device-info
          - hostPath: {path: /run/bayplan/dra-driver, type: DirectoryOrCreate}
            name: run
      updateStrategy:
        rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
edits: {}
