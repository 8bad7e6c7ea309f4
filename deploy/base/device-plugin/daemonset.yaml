apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bayplan-device-plugin
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-device-plugin}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-device-plugin}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-device-plugin}
      annotations: {bayplan.dev/metrics-port: "21701"}
    spec:
      serviceAccountName: bayplan-device-plugin
      containers:
        - name: main
          image: bayplan-device-plugin
          readinessProbe: {httpGet: {port: 21701}}
          livenessProbe: {httpGet: {port: 21701}}
          resources:
            requests: {cpu: 10m, memory: 80Mi}
            limits: {memory: 256Mi}
          args:
            - --http-address=[$(HTTP_HOST)]:21701
            - --sysroot=/host
            - --config=/etc/bayplan/inventory.yaml
          volumeMounts:
            # To register with kubelet, and to put its own sockets beside kubelet's.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            # To learn which pod holds a device.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # Where Multus looks for the details of a network device.
            - {name: device-info, mountPath: /host/var/run/k8s.cni.cncf.io/devinfo/dp}
            # Its report's socket.
            - {name: run, mountPath: /run/bayplan/device-plugin}
            # The ORM's report, which says where exclusive CPUs are free.
            - {name: orm, mountPath: /run/bayplan/orm, readOnly: true}
      volumes:
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}}
        - name: device-info
          hostPath: {path: /var/run/k8s.cni.cncf.io/devinfo/dp, type: DirectoryOrCreate}
        - {name: run, hostPath: {path: /run/bayplan/device-plugin, type: DirectoryOrCreate}}
        - {name: orm, hostPath: {path: /run/bayplan/orm, type: DirectoryOrCreate}}
