apiVersion: v1
kind: ConfigMap
metadata:
  name: bayplan-kubelet-dir
  annotations: {config.kubernetes.io/local-config: "true"}
data:
  path: /var/snap/microk8s/common/var/lib/kubelet
