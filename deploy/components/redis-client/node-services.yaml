# Where a node service sends its report, and the token that says which node it speaks for.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --informer-address=bayplan-informer.$(POD_NAMESPACE).svc:7443
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --informer-ca-file=/etc/bayplan-informer/ca.crt
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --informer-token-file=/etc/bayplan-informer/token
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: informer, mountPath: /etc/bayplan-informer, readOnly: true}
- op: add
  path: /spec/template/spec/volumes/-
  value:
    name: informer
    projected:
      defaultMode: 0440
      sources:
        - serviceAccountToken: {path: token, audience: bayplan-informer, expirationSeconds: 7200}
        # A node service never waits for the informer. It reads the file when it appears.
        - configMap: {name: bayplan-ca, optional: true}
