# Written by `make chart` from deploy/components/informer-nodes-proxy. Edit that, not this.
objects: {}
edits:
  ClusterRole/bayplan-kubelet-reader:
  - at: []
    key: rules
    add:
    - apiGroups: ['']
      resources: [nodes/proxy]
      verbs: [get]
    remove: []
