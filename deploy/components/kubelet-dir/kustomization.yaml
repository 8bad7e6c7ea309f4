# Moves kubelet's folder to the path in a ConfigMap named bayplan-kubelet-dir; the k0s component
# shows its use. device-plugins/ stays, since kubelet keeps it in /var/lib/kubelet regardless.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: ConfigMap, name: bayplan-kubelet-dir, fieldPath: data.path}
    targets:
      - select: {kind: DaemonSet, name: bayplan-device-plugin}
        fieldPaths: ["spec.template.spec.volumes.[name=pod-resources].hostPath.path"]
        options: {delimiter: /pod-resources}
      - select: {kind: DaemonSet, name: bayplan-podresources}
        fieldPaths: ["spec.template.spec.volumes.[name=pod-resources].hostPath.path"]
        options: {delimiter: /pod-resources}
      # A DRA driver tells kubelet where its socket is, so it must see the host's own paths. The ORM
      # is one too, for claims on CPUs.
      - select: {kind: DaemonSet, name: bayplan-dra-driver}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=BAYPLAN_KUBELET_DIR].value"]
      - select: {kind: DaemonSet, name: bayplan-dra-driver}
        fieldPaths:
          - spec.template.spec.volumes.[name=endpoint].hostPath.path
          - spec.template.spec.volumes.[name=registry].hostPath.path
          - spec.template.spec.containers.0.volumeMounts.[name=endpoint].mountPath
          - spec.template.spec.containers.0.volumeMounts.[name=registry].mountPath
        options: {delimiter: /plugins}
      - select: {kind: DaemonSet, name: bayplan-dra-driver}
        fieldPaths:
          - spec.template.spec.volumes.[name=pod-resources].hostPath.path
          - spec.template.spec.containers.0.volumeMounts.[name=pod-resources].mountPath
        options: {delimiter: /pod-resources}
      - select: {kind: DaemonSet, name: bayplan-dra-driver}
        fieldPaths: ["spec.template.spec.containers.0.volumeMounts.[name=device-plugins].mountPath"]
        options: {delimiter: /device-plugins}
      - select: {kind: DaemonSet, name: bayplan-orm}
        fieldPaths: ["spec.template.spec.containers.0.env.[name=BAYPLAN_KUBELET_DIR].value"]
      - select: {kind: DaemonSet, name: bayplan-orm}
        fieldPaths:
          - spec.template.spec.volumes.[name=endpoint].hostPath.path
          - spec.template.spec.volumes.[name=registry].hostPath.path
          - spec.template.spec.containers.0.volumeMounts.[name=endpoint].mountPath
          - spec.template.spec.containers.0.volumeMounts.[name=registry].mountPath
        options: {delimiter: /plugins}
      - select: {kind: DaemonSet, name: bayplan-orm}
        fieldPaths:
          - spec.template.spec.volumes.[name=pod-resources].hostPath.path
          - spec.template.spec.containers.0.volumeMounts.[name=pod-resources].mountPath
        options: {delimiter: /pod-resources}
      - select: {kind: DaemonSet, name: bayplan-orm}
        fieldPaths: ["spec.template.spec.containers.0.volumeMounts.[name=device-plugins].mountPath"]
        options: {delimiter: /device-plugins}
