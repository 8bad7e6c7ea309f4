# One file for a cluster with two kinds of node. Try it for either kind:
#   bayplan topology --sysroot example --config pools.yaml --label example.com/pool=gpu
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement:
  mode: observe                       # Most nodes pin nothing.
  overrides:
    - nodeSelector: {example.com/pool: gpu}
      mode: claims
      reservedCpus: 0,8,16,24         # The first core of each socket, for the system.
      reservedMemory:
        - {numaNode: 0, limits: {memory: 4Gi}}
        - {numaNode: 1, limits: {memory: 2Gi, hugepages-2Mi: 1Gi}}
resources:
  - name: example.com/gpu
    expose: dra
    nodeSelector: {example.com/pool: gpu}
    pci: {vendor: fff0, device: 0001}
    expect: 2                         # A GPU that falls off the bus needs attention.
  - name: example.com/fuse            # On every node.
    paths: [/dev/fuse]
    replicas: 10
