apiVersion: apps/v1
kind: Deployment
metadata:
  name: bayplan-redis
  namespace: bayplan-system
spec:
  template:
    spec:
      containers:
        - name: main
          command: [redis-server, /etc/redis/tls.conf]
          volumeMounts:
            - {name: tls, mountPath: /etc/redis-tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: bayplan-redis-tls
            defaultMode: 0440
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
