apiVersion: apps/v1
kind: Deployment
metadata:
  name: bayplan-redis
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-redis}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: bayplan-redis}
  # Two at once would each hear from only some of the services.
  strategy: {type: Recreate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-redis}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          image: redis:7.2
          command: [redis-server, /etc/redis/redis.conf]
          args: [
            # Nodes write reports and announce them. They cannot list keys, subscribe or script.
            --user, node, "on", "#$(NODE_SHA256)", "~bayplan:v1:report:*", "&bayplan:v1:report:*",
            +hello, +ping, +multi, +exec,
            +hget, +hset, +del, +pttl, +expire, +publish,
            # For a Redis of your own that has these rights: another database, or Cluster.
            +select, +cluster|slots, +command, +asking,
            --user, informer, "on", "#$(INFORMER_SHA256)", "~bayplan:*", "&bayplan:*",
            +@all, -@dangerous, -@admin,
          ]
          env:
            - name: NODE_SHA256
              valueFrom: {secretKeyRef: {name: bayplan-redis-node, key: sha256}}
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
      volumes:
        - {name: config, configMap: {name: bayplan-redis-server}}
