# Written by `make chart` from deploy/components/open-devices. Edit that, not this.
objects: {}
edits:
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec, containers, securityContext]
    key: allowPrivilegeEscalation
    value: true
  - at: [spec, template, spec, containers, securityContext]
    key: privileged
    value: true
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers, securityContext]
    key: allowPrivilegeEscalation
    value: true
  - at: [spec, template, spec, containers, securityContext]
    key: privileged
    value: true
