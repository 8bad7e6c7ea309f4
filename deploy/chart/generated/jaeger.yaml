# Written by `make chart` from deploy/components/jaeger. Edit that, not this.
objects:
  ConfigMap/bayplan-jaeger:
    apiVersion: v1
    data:
      config.yaml: |
        # Takes OTLP, keeps recent traces in memory, and serves Jaeger's pages and API.
        receivers:
          otlp: {protocols: {grpc: {endpoint: ":4317"}}}
        exporters:
          jaeger_storage_exporter: {trace_storage: recent}
        extensions:
          jaeger_storage: {backends: {recent: {memory: {max_traces: 20000}}}}
          jaeger_query: {storage: {traces: recent}, http: {endpoint: ":16686"}}
        service:
          extensions: [jaeger_storage, jaeger_query]
          pipelines:
            traces: {receivers: [otlp], exporters: [jaeger_storage_exporter]}
          telemetry: {metrics: {level: none}}
    kind: ConfigMap
    metadata: {name: bayplan-jaeger, namespace: bayplan-system}
  Service/bayplan-jaeger:
    apiVersion: v1
    kind: Service
    metadata: {name: bayplan-jaeger, namespace: bayplan-system}
    spec:
      ports:
      - {name: otlp, port: 4317, targetPort: otlp}
      selector: {app.kubernetes.io/name: bayplan-jaeger}
  Deployment/bayplan-jaeger:
    apiVersion: apps/v1
    kind: Deployment
    metadata:
      labels: {app.kubernetes.io/name: bayplan-jaeger, app.kubernetes.io/part-of: bayplan}
      name: bayplan-jaeger
      namespace: bayplan-system
    spec:
      selector:
        matchLabels: {app.kubernetes.io/name: bayplan-jaeger}
      template:
        metadata:
          annotations: {bayplan.dev/starts-without-orm: 'true'}
          labels: {app.kubernetes.io/name: bayplan-jaeger, app.kubernetes.io/part-of: bayplan}
        spec:
          automountServiceAccountToken: false
          containers:
          - args: [--config=/etc/jaeger/config.yaml]
            env:
            - {name: OTEL_TRACES_SAMPLER, value: always_off}
            image: docker.io/jaegertracing/jaeger:2.12.0
            livenessProbe:
              failureThreshold: 6
              httpGet: {port: ui}
              timeoutSeconds: 5
            name: main
            ports:
            - {containerPort: 4317, name: otlp}
            - {containerPort: 16686, name: ui}
            readinessProbe:
              periodSeconds: 3
              tcpSocket: {port: otlp}
            resources:
              limits: {memory: 512Mi}
              requests: {cpu: 20m, memory: 64Mi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop: [ALL]
              readOnlyRootFilesystem: true
            terminationMessagePolicy: FallbackToLogsOnError
            volumeMounts:
            - {mountPath: /etc/jaeger, name: config, readOnly: true}
          enableServiceLinks: false
          nodeSelector: {kubernetes.io/os: linux}
          priorityClassName: bayplan-cluster-service
          securityContext:
            fsGroup: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            runAsUser: 65532
            seccompProfile: {type: RuntimeDefault}
          volumes:
          - configMap: {name: bayplan-jaeger}
            name: config
  NetworkPolicy/bayplan-informer-to-jaeger:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-informer-to-jaeger, namespace: bayplan-system}
    spec:
      egress:
      - ports:
        - {port: 4317}
        to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: bayplan-jaeger}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-informer}
      policyTypes: [Egress]
  NetworkPolicy/bayplan-jaeger:
    apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: {name: bayplan-jaeger, namespace: bayplan-system}
    spec:
      ingress:
      - ports:
        - {port: 4317}
      podSelector:
        matchLabels: {app.kubernetes.io/name: bayplan-jaeger}
      policyTypes: [Ingress]
edits:
  Deployment/bayplan-informer:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: 'http://bayplan-jaeger:4317'}
    remove: []
  DaemonSet/bayplan-device-plugin:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: 'http://bayplan-jaeger:4317'}
    remove: []
  DaemonSet/bayplan-dra-driver:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: 'http://bayplan-jaeger:4317'}
    remove: []
  DaemonSet/bayplan-orm:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: 'http://bayplan-jaeger:4317'}
    remove: []
  DaemonSet/bayplan-podresources:
  - at: [spec, template, spec, containers]
    key: env
    add:
    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: 'http://bayplan-jaeger:4317'}
    remove: []
