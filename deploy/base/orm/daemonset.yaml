apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bayplan-orm
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-orm}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-orm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-orm}
      annotations: {bayplan.dev/metrics-port: "21703"}
    spec:
      serviceAccountName: bayplan-orm
      containers:
        - name: main
          image: bayplan-orm
          readinessProbe: {httpGet: {port: 21703}}
          livenessProbe: {httpGet: {port: 21703}}
          resources:
            requests: {cpu: 100m, memory: 80Mi}
            limits: {memory: 256Mi}
          args:
            - --http-address=[$(HTTP_HOST)]:21703
            - --sysroot=/host
            - --config=/etc/bayplan/inventory.yaml
          volumeMounts:
            - {name: inventory, mountPath: /etc/bayplan, readOnly: true}
            # To place a container before it starts. The folder, as the runtime replaces its socket.
            - {name: nri, mountPath: /host/run/nri, readOnly: true}
            # To resize the shared pool, and to repair cpusets.
            - {name: cgroups, mountPath: /host/sys/fs/cgroup}
            # To keep systemd from putting old cpusets back: drop-ins, and its socket.
            - {name: systemd, mountPath: /host/run/systemd}
            # The machine's topology.
            - {name: sys, mountPath: /host/sys, readOnly: true, recursiveReadOnly: IfPossible}
            - {name: cpuinfo, mountPath: /host/proc/cpuinfo, readOnly: true}
            - {name: meminfo, mountPath: /host/proc/meminfo, readOnly: true}
            # Kubelet's socket and its checkpoint of devices, for a container's devices.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            # For claims on CPUs: to register with kubelet, its own socket, and its CDI specs.
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: endpoint, mountPath: /var/lib/kubelet/plugins/cpus.bayplan.dev}
            - {name: cdi, mountPath: /host/var/run/cdi}
            # Its checkpoint.
            - {name: state, mountPath: /var/lib/bayplan}
            # Its report's socket, and those of resource plugins.
            - {name: run, mountPath: /run/bayplan}
      volumes:
        - {name: inventory, configMap: {name: bayplan-inventory}}
        - {name: nri, hostPath: {path: /run/nri, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: systemd, hostPath: {path: /run/systemd, type: DirectoryOrCreate}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: cpuinfo, hostPath: {path: /proc/cpuinfo, type: File}}
        - {name: meminfo, hostPath: {path: /proc/meminfo, type: File}}
        - {name: pod-resources, hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}}
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: endpoint
          hostPath: {path: /var/lib/kubelet/plugins/cpus.bayplan.dev, type: DirectoryOrCreate}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/bayplan, type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: /run/bayplan, type: DirectoryOrCreate}}
