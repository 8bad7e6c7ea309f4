apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          volumeMounts:
            # Kubelet's checkpoint of devices, put back among its other files.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            # Has kubelet make that mount point, which the runtime cannot do in a read-only mount.
            - {name: mount-point, subPath: device-plugins, mountPath: /mnt, readOnly: true}
      volumes:
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: mount-point, hostPath: {path: /var/lib/kubelet, type: Directory}}
