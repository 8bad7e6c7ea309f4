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
          image: jaegertracing/all-in-one:1.62.0
          args: [--memory.max-traces=20000, "--collector.otlp.grpc.host-port=:4317"]
          ports:
            - {name: otlp, containerPort: 4317}
            - {name: admin, containerPort: 14269}
            - {name: ui, containerPort: 16686}
          readinessProbe: {httpGet: {port: admin}, periodSeconds: 3}
          livenessProbe: {httpGet: {port: admin}, failureThreshold: 6}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 512Mi}
