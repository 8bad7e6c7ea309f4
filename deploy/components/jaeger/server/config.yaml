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
