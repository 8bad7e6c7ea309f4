# Written by `make chart` from deploy/components/talos. Edit that, not this.
objects: {}
edits:
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add: []
    remove:
    - {mountPath: /host/etc/cdi, name: static-cdi, readOnly: true}
  - at: [spec, template, spec]
    key: volumes
    add: []
    remove:
    - hostPath: {path: /etc/cdi, type: DirectoryOrCreate}
      name: static-cdi
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add: []
    remove:
    - {mountPath: /host/etc/cdi, name: static-cdi, readOnly: true}
  - at: [spec, template, spec]
    key: volumes
    add: []
    remove:
    - hostPath: {path: /etc/cdi, type: DirectoryOrCreate}
      name: static-cdi
