# Written by `make chart` from deploy/components/crds. Edit that, not this.
objects:
  CustomResourceDefinition/devices.scheduling.koordinator.sh:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: devices.scheduling.koordinator.sh}
    spec:
      group: scheduling.koordinator.sh
      names: {kind: Device, plural: devices}
      scope: Cluster
      versions:
      - name: v1alpha1
        schema:
          openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
        served: true
        storage: true
  CustomResourceDefinition/nodemetrics.slo.koordinator.sh:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: nodemetrics.slo.koordinator.sh}
    spec:
      group: slo.koordinator.sh
      names: {kind: NodeMetric, plural: nodemetrics}
      scope: Cluster
      versions:
      - name: v1alpha1
        schema:
          openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
        served: true
        storage: true
        subresources:
          status: {}
  CustomResourceDefinition/noderesourcetopologies.topology.node.k8s.io:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata:
      annotations: {api-approved.kubernetes.io: 'unapproved, a stand-in for the upstream definition'}
      name: noderesourcetopologies.topology.node.k8s.io
    spec:
      group: topology.node.k8s.io
      names: {kind: NodeResourceTopology, plural: noderesourcetopologies}
      scope: Cluster
      versions:
      - name: v1alpha2
        schema:
          openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
        served: true
        storage: true
  CustomResourceDefinition/nodeslos.slo.koordinator.sh:
    apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: nodeslos.slo.koordinator.sh}
    spec:
      group: slo.koordinator.sh
      names: {kind: NodeSLO, plural: nodeslos}
      scope: Cluster
      versions:
      - name: v1alpha1
        schema:
          openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
        served: true
        storage: true
        subresources:
          status: {}
edits: {}
