# The informer's certificate is made in the cluster, once, unless the Secret already has one.
apiVersion: v1
kind: Secret
metadata: {name: bayplan-informer-tls, namespace: bayplan-system}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: bayplan-ca, namespace: bayplan-system}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: bayplan-informer-certificate
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-informer-certificate}
  # base/credentials explains these.
  annotations: {internal.config.kubernetes.io/needsHashSuffix: enabled}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/name: bayplan-informer-certificate}
    spec:
      serviceAccountName: bayplan-informer-certificate
      restartPolicy: OnFailure
      containers:
        - name: main
          image: bayplan-informer
          command: [/opt/bayplan/bin/python, -m, bayplan.informer.provision]
          args:
            - --certificate-for=bayplan-informer
            - --ca-config-map=bayplan-ca
          resources:
            requests: {cpu: 50m, memory: 96Mi}
            limits: {memory: 192Mi}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
---
# RBAC cannot limit creating to a name, which is why the objects above are shipped empty.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [bayplan-informer-tls]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [bayplan-ca]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: bayplan-informer-certificate}
subjects:
  - {kind: ServiceAccount, name: bayplan-informer-certificate, namespace: bayplan-system}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: bayplan-informer-certificate, namespace: bayplan-system}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer-certificate}
  policyTypes: [Egress]
  egress:
    # The API server.
    - ports: [{port: 443}, {port: 6443}, {port: 8443}, {port: 16443}]
