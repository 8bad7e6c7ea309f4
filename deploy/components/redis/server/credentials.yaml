# The password and the certificate are made in the cluster, once.
apiVersion: v1
kind: Secret
metadata: {name: bayplan-redis-informer, namespace: bayplan-system}
---
apiVersion: v1
kind: Secret
metadata: {name: bayplan-redis-tls, namespace: bayplan-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: bayplan-redis-ca, namespace: bayplan-system}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: bayplan-redis-credentials
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-redis-credentials}
  # base/credentials explains these.
  annotations: {internal.config.kubernetes.io/needsHashSuffix: enabled}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-redis-credentials}
    spec:
      serviceAccountName: bayplan-redis-credentials
      restartPolicy: OnFailure
      containers:
        - name: main
          image: bayplan-informer
          command: [/opt/bayplan/bin/python, -m, bayplan.informer.provision]
          args:
            - --password-in=bayplan-redis-informer
            - --certificate-for=bayplan-redis
            - --ca-config-map=bayplan-redis-ca
          resources:
            requests: {cpu: 50m, memory: 96Mi}
            limits: {memory: 192Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
---
# RBAC cannot limit creating to a name, which is why the objects above are shipped empty.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [bayplan-redis-informer, bayplan-redis-tls]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [bayplan-redis-ca]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-redis-credentials}
subjects:
  - {kind: ServiceAccount, name: bayplan-redis-credentials, namespace: bayplan-system}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: bayplan-redis-credentials, namespace: bayplan-system}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-redis-credentials}
  policyTypes: [Egress]
  egress:
    # The API server.
    - ports: [{port: 443}, {port: 6443}, {port: 8443}, {port: 16443}]
