apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      containers:
        - name: main
          env:
            - name: BAYPLAN_REDIS_URL
              valueFrom: {configMapKeyRef: {name: bayplan-redis, key: informer-url}}
            - {name: BAYPLAN_REDIS_PASSWORD_FILE, value: /etc/bayplan-redis/password}
          volumeMounts:
            - {name: redis, mountPath: /etc/bayplan-redis, readOnly: true}
      volumes:
        - name: redis
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: bayplan-redis-informer
                  items: [{key: password, path: password}]
              - configMap: {name: bayplan-redis-ca, optional: true}
