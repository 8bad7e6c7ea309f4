# A Jaeger that keeps recent traces in memory, and whichever services are present sending to it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [server]
patches:
  - target: {kind: DaemonSet|Deployment, name: bayplan-(device-plugin|dra-driver|informer|orm|podresources)}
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
                env:
                  - name: OTEL_EXPORTER_OTLP_ENDPOINT
                    value: http://bayplan-jaeger:4317
