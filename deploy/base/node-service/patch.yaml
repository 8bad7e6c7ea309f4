apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: any
  labels: {app.kubernetes.io/part-of: bayplan}
spec:
  # The new pod is ready before the old one stops. No container declares its HTTP port, since the
  # scheduler would then keep the two apart; they share it.
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: bayplan}
      # For a runtime that is set to start no other container while the ORM is away.
      annotations: {bayplan.dev/starts-without-orm: "true"}
    spec:
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # Nodes with special hardware are usually tainted.
      tolerations: [{operator: Exists}]
      # CNI plugins call podresources, so these must start before there is a pod network. The
      # kernel also shows network interfaces and sends hot-plug events only here.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      securityContext:
        # Kubelet's and the runtime's sockets and folders belong to root. Being their owner is
        # enough: no capability is needed.
        runAsUser: 0
        # SELinux lets no confined container reach those sockets.
        seLinuxOptions: {type: spc_t}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          env:
            - {name: BAYPLAN_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: BAYPLAN_ACT_AS_NODE, value: "true"}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: BAYPLAN_OWN_POD, value: $(POD_NAMESPACE)/$(POD_NAME)}
            - {name: BAYPLAN_KUBELET_DIR, value: /var/lib/kubelet}
            - {name: BAYPLAN_READY_FILE, value: /tmp/ready}
            - {name: HTTP_HOST, value: 127.0.0.1}
          # During an update either pod may answer on the port, but only this one makes this file.
          startupProbe:
            exec: {command: [/bin/sh, -c, test -e /tmp/ready]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe: {httpGet: {host: 127.0.0.1, path: /readyz}, timeoutSeconds: 5}
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
