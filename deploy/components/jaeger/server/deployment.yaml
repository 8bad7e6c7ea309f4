apiVersion: apps/v1
kind: Deployment
metadata:
  name: bayplan-jaeger
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-jaeger}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-jaeger}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-jaeger}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          image: docker.io/jaegertracing/jaeger:2.12.0
          args: [--config=/etc/jaeger/config.yaml]
          env:
            # Jaeger would otherwise fill its store with traces of its own queries.
            - {name: OTEL_TRACES_SAMPLER, value: always_off}
          ports:
            - {name: otlp, containerPort: 4317}
            - {name: ui, containerPort: 16686}
          readinessProbe: {tcpSocket: {port: otlp}, periodSeconds: 3}
          livenessProbe: {httpGet: {port: ui}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/jaeger, readOnly: true}
      volumes:
        - {name: config, configMap: {name: bayplan-jaeger}}
