apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bayplan-podresources
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-podresources}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-podresources}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-podresources}
      annotations: {bayplan.dev/metrics-port: "21704"}
    spec:
      serviceAccountName: bayplan-podresources
      containers:
        - name: main
          image: bayplan-podresources
          readinessProbe: {httpGet: {port: 21704}}
          livenessProbe: {httpGet: {port: 21704}}
          resources:
            requests: {cpu: 20m, memory: 80Mi}
            limits: {memory: 256Mi}
          args:
            - --http-address=[$(HTTP_HOST)]:21704
            - --sysroot=/host
          volumeMounts:
            # Kubelet's socket. Its checkpoint of devices, and the pods' cgroups, say whether an
            # answer is still fresh.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            - name: cgroups
              mountPath: /host/sys/fs/cgroup
              readOnly: true
              recursiveReadOnly: IfPossible
            # The machine's topology.
            - {name: sys-devices, mountPath: /host/sys/devices, readOnly: true}
            - {name: cpuinfo, mountPath: /host/proc/cpuinfo, readOnly: true}
            - {name: meminfo, mountPath: /host/proc/meminfo, readOnly: true}
            # Its own sockets, and the other services' reports.
            - {name: run, mountPath: /run/bayplan}
      volumes:
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: sys-devices, hostPath: {path: /sys/devices, type: Directory}}
        - {name: cpuinfo, hostPath: {path: /proc/cpuinfo, type: File}}
        - {name: meminfo, hostPath: {path: /proc/meminfo, type: File}}
        - {name: run, hostPath: {path: /run/bayplan, type: DirectoryOrCreate}}
