# No narrower built-in SCC allows host paths, the host's network and the SELinux type spc_t.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: bayplan-node-services-scc, namespace: bayplan-system}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:privileged
subjects:
  - {kind: ServiceAccount, name: bayplan-device-plugin}
  - {kind: ServiceAccount, name: bayplan-dra-driver}
  - {kind: ServiceAccount, name: bayplan-orm}
  - {kind: ServiceAccount, name: bayplan-podresources}
---
# A policy sees the port of the DNS pods, not that of their Service.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: bayplan-informer-to-openshift-dns, namespace: bayplan-system}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 5353, protocol: UDP}, {port: 5353}]
