apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bayplan-dra-driver
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-dra-driver}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-dra-driver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-dra-driver}
      annotations: {bayplan.dev/metrics-port: "21702"}
    spec:
      serviceAccountName: bayplan-dra-driver
      containers:
        - name: main
          image: bayplan-dra-driver
          readinessProbe: {httpGet: {port: 21702}}
          livenessProbe: {httpGet: {port: 21702}}
          resources:
            requests: {cpu: 10m, memory: 80Mi}
            limits: {memory: 256Mi}
          args:
            - --http-address=[$(HTTP_HOST)]:21702
            - --sysroot=/host
            - --config=/etc/bayplan/inventory.yaml
            - --cdi-root=/host/var/run/cdi
            - --instance-id=$(POD_UID)
          env:
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          volumeMounts:
            # To register with kubelet.
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            # Its own socket, but no other driver's.
            - {name: endpoint, mountPath: /var/lib/kubelet/plugins/devices.bayplan.dev}
            # To learn whether a pod still holds a device through the device plugin.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # Where Multus looks for the details of a network device.
            - {name: device-info, mountPath: /host/var/run/k8s.cni.cncf.io/devinfo/dp}
            # Its report's socket, and the files that describe a claim's devices to its containers.
            - {name: run, mountPath: /run/bayplan/dra-driver}
      volumes:
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: endpoint
          hostPath: {path: /var/lib/kubelet/plugins/devices.bayplan.dev, type: DirectoryOrCreate}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}}
        - name: device-info
          hostPath: {path: /var/run/k8s.cni.cncf.io/devinfo/dp, type: DirectoryOrCreate}
        - {name: run, hostPath: {path: /run/bayplan/dra-driver, type: DirectoryOrCreate}}
