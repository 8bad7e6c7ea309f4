# Written by `make chart` from deploy/components/gpu. Edit that, not this.
objects: {}
edits:
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec, containers, securityContext]
    key: allowPrivilegeEscalation
    value: true
  - at: [spec, template, spec, containers, securityContext]
    key: privileged
    value: true
  - at: [spec, template, spec]
    key: hostPID
    value: true
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: BAYPLAN_NODE_ROOT, value: /proc/1/root}
    remove: []
  - at: [spec, template, spec, containers, securityContext]
    key: allowPrivilegeEscalation
    value: true
  - at: [spec, template, spec, containers, securityContext]
    key: privileged
    value: true
  - at: [spec, template, spec]
    key: hostPID
    value: true
