# Opens the device without root or any privilege. `kubectl logs first-device` shows it.
apiVersion: v1
kind: Pod
metadata:
  name: first-device
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: docker.io/library/busybox:1.37
      command: [sh, -ec, "exec 3<>/dev/net/tun; echo user $(id -u) opened /dev/net/tun"]
      resources:
        limits: {example.com/tun: 1}
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
