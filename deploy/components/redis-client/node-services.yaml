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
            - name: BAYPLAN_REDIS_URL
              valueFrom: {configMapKeyRef: {name: bayplan-redis, key: node-url}}
            - {name: BAYPLAN_REDIS_PASSWORD_FILE, value: /etc/bayplan-redis/password}
          volumeMounts:
            - {name: redis, mountPath: /etc/bayplan-redis, readOnly: true}
      volumes:
        - name: redis
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: bayplan-redis-node
                  items: [{key: password, path: password}]
                  # A node service never waits for Redis. It reads the file when it appears.
                  optional: true
              - configMap: {name: bayplan-redis-ca, optional: true}
