apiVersion: apps/v1
kind: Deployment
metadata:
  name: bayplan-informer
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-informer}
spec:
  # No `replicas`, so that applying again does not undo `kubectl scale` or the autoscaler.
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer}
  # Only one replica may run without Redis. With it, updates surge.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-informer}
      annotations: {bayplan.dev/metrics-port: "21705"}
    spec:
      serviceAccountName: bayplan-informer
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: bayplan-informer}
      containers:
        - name: main
          image: bayplan-informer
          args:
            - --listen-address=:7443
            - --advertise-address=$(POD_IP):7443
            - --http-address=:21705
            - --tls-cert-file=/etc/bayplan-tls/tls.crt
            - --tls-key-file=/etc/bayplan-tls/tls.key
          env:
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: http, containerPort: 21705}
          startupProbe:
            httpGet: {port: http, path: /healthz}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe: {httpGet: {port: http, path: /readyz}, periodSeconds: 3, timeoutSeconds: 5}
          livenessProbe: {httpGet: {port: http, path: /healthz}, timeoutSeconds: 5, failureThreshold: 6}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: tls, mountPath: /etc/bayplan-tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: bayplan-informer-tls
            defaultMode: 0440
            # Naming the keys holds the pod back until they have been made.
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bayplan-informer
  namespace: bayplan-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer}
