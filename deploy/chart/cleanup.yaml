# A JSON patch that has a DaemonSet run its service's --cleanup on every node at once. The chart's
# uninstall hook and deploy/uninstall both apply it, with the service's module in place of MODULE.
- op: add
  path: /spec/updateStrategy/rollingUpdate
  value: {maxSurge: 0, maxUnavailable: 100%}
# Only the startup probe stays. It waits for /tmp/ready, so the rollout ends when every node is clean.
- {op: add, path: /spec/template/spec/containers/0/readinessProbe, value: null}
- {op: add, path: /spec/template/spec/containers/0/livenessProbe, value: null}
- op: add
  path: /spec/template/spec/containers/0/command
  value:
    - /opt/bayplan/bin/python
    - -c
    - |
      import signal, subprocess, sys
      signal.signal(signal.SIGTERM, lambda *_: sys.exit())
      subprocess.run([sys.executable, "-m", "MODULE", *sys.argv[1:], "--cleanup"], check=True)
      open("/tmp/ready", "w")
      signal.pause()
