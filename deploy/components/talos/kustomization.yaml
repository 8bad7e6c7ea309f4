# Talos's /etc is read-only, so /etc/cdi cannot be made there. Vendors' specs are in /var/run/cdi.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: bayplan-(device-plugin|dra-driver)}
    patch: |-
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
                  - {mountPath: /host/etc/cdi, $patch: delete}
            volumes:
              - {name: static-cdi, $patch: delete}
