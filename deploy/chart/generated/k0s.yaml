# Written by `make chart` from deploy/components/k0s. Edit that, not this.
objects: {}
edits:
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec]
    key: volumes
    add:
    - hostPath: {path: /var/lib/k0s/kubelet/pod-resources, type: Directory}
      name: pod-resources
    remove:
    - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
      name: pod-resources
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: BAYPLAN_KUBELET_DIR, value: /var/lib/k0s/kubelet}
    remove:
    - {name: BAYPLAN_KUBELET_DIR, value: /var/lib/kubelet}
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /var/lib/k0s/kubelet/plugins_registry, name: registry}
    - {mountPath: /var/lib/k0s/kubelet/plugins/devices.bayplan.dev, name: endpoint}
    - {mountPath: /var/lib/k0s/kubelet/device-plugins, name: device-plugins, readOnly: true}
    - {mountPath: /var/lib/k0s/kubelet/pod-resources, name: pod-resources, readOnly: true}
    remove:
    - {mountPath: /var/lib/kubelet/plugins_registry, name: registry}
    - {mountPath: /var/lib/kubelet/plugins/devices.bayplan.dev, name: endpoint}
    - {mountPath: /var/lib/kubelet/device-plugins, name: device-plugins, readOnly: true}
    - {mountPath: /var/lib/kubelet/pod-resources, name: pod-resources, readOnly: true}
  - at: [spec, template, spec]
    key: volumes
    add:
    - hostPath: {path: /var/lib/k0s/kubelet/plugins_registry, type: Directory}
      name: registry
    - hostPath: {path: /var/lib/k0s/kubelet/plugins/devices.bayplan.dev, type: DirectoryOrCreate}
      name: endpoint
    - hostPath: {path: /var/lib/k0s/kubelet/pod-resources, type: Directory}
      name: pod-resources
    remove:
    - hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
      name: registry
    - hostPath: {path: /var/lib/kubelet/plugins/devices.bayplan.dev, type: DirectoryOrCreate}
      name: endpoint
    - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
      name: pod-resources
  DaemonSet/bayplan-orm:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: BAYPLAN_KUBELET_DIR, value: /var/lib/k0s/kubelet}
    remove:
    - {name: BAYPLAN_KUBELET_DIR, value: /var/lib/kubelet}
  - at: [spec, template, spec, containers]
    key: volumeMounts
    add:
    - {mountPath: /var/lib/k0s/kubelet/pod-resources, name: pod-resources, readOnly: true}
    - {mountPath: /var/lib/k0s/kubelet/device-plugins, name: device-plugins, readOnly: true}
    - {mountPath: /var/lib/k0s/kubelet/plugins_registry, name: registry}
    - {mountPath: /var/lib/k0s/kubelet/plugins/cpus.bayplan.dev, name: endpoint}
    remove:
    - {mountPath: /var/lib/kubelet/pod-resources, name: pod-resources, readOnly: true}
    - {mountPath: /var/lib/kubelet/device-plugins, name: device-plugins, readOnly: true}
    - {mountPath: /var/lib/kubelet/plugins_registry, name: registry}
    - {mountPath: /var/lib/kubelet/plugins/cpus.bayplan.dev, name: endpoint}
  - at: [spec, template, spec]
    key: volumes
    add:
    - hostPath: {path: /var/lib/k0s/kubelet/pod-resources, type: Directory}
      name: pod-resources
    - hostPath: {path: /var/lib/k0s/kubelet/plugins_registry, type: Directory}
      name: registry
    - hostPath: {path: /var/lib/k0s/kubelet/plugins/cpus.bayplan.dev, type: DirectoryOrCreate}
      name: endpoint
    remove:
    - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
      name: pod-resources
    - hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
      name: registry
    - hostPath: {path: /var/lib/kubelet/plugins/cpus.bayplan.dev, type: DirectoryOrCreate}
      name: endpoint
  DaemonSet/bayplan-podresources:
  - at: [spec, template, spec]
    key: volumes
    add:
    - hostPath: {path: /var/lib/k0s/kubelet/pod-resources, type: Directory}
      name: pod-resources
    remove:
    - hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
      name: pod-resources
