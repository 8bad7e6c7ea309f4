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
            - {name: inventory, mountPath: /etc/bayplan, readOnly: true}
            # To find devices. The runtime's device rules keep the pod from opening them.
            - {name: dev, mountPath: /host/dev, readOnly: true, recursiveReadOnly: IfPossible}
            - {name: sys, mountPath: /host/sys, readOnly: true, recursiveReadOnly: IfPossible}
            # Which containers exist. Below /sys it would be writable on a runtime that cannot make
            # a mount read-only all the way down.
            - name: cgroups
              mountPath: /host/sys/fs/cgroup
              readOnly: true
              recursiveReadOnly: IfPossible
            # To read vendors' CDI specs, and to write its own.
            - {name: static-cdi, mountPath: /host/etc/cdi, readOnly: true}
            - {name: cdi, mountPath: /host/var/run/cdi}
            # Checkpoints, and the ledger that keeps a device from being held through both doors.
            - {name: state, mountPath: /var/lib/bayplan}
      volumes:
        - {name: inventory, configMap: {name: bayplan-inventory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: static-cdi, hostPath: {path: /etc/cdi, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/bayplan, type: DirectoryOrCreate}}
