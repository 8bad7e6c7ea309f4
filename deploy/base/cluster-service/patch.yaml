apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
  labels: {app.kubernetes.io/part-of: bayplan}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: bayplan}
      # For a runtime that is set to start no other container while the ORM is away.
      annotations: {bayplan.dev/starts-without-orm: "true"}
    spec:
      priorityClassName: bayplan-cluster-service
      nodeSelector: {kubernetes.io/os: linux}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
