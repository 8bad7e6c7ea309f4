apiVersion: apps/v1
kind: Deployment
metadata:
  name: bayplan-redis
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-redis}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-redis}
  # Two at once would each hear from only some of the informer's replicas.
  strategy: {type: Recreate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-redis}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          # CRI-O refuses a name that has no registry.
          image: docker.io/library/redis:7.2
          command: [redis-server, /etc/redis/redis.conf]
          args: [
            --user, informer, "on", "#$(INFORMER_SHA256)", "~bayplan:*", "&bayplan:*",
            +@all, -@dangerous, -@admin,
          ]
          env:
            - name: INFORMER_SHA256
              valueFrom: {secretKeyRef: {name: bayplan-redis-informer, key: sha256}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 3}
          livenessProbe: {tcpSocket: {port: redis}, failureThreshold: 6}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/redis, readOnly: true}
            - {name: tls, mountPath: /etc/redis-tls, readOnly: true}
      volumes:
        - {name: config, configMap: {name: bayplan-redis-server}}
        - name: tls
          secret:
            secretName: bayplan-redis-tls
            defaultMode: 0440
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
