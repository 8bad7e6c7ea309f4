# Nodes of the pool "dataplane" offer CPUs and VFs to claims. The others pin nothing.
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement:
  mode: observe
  overrides:
    - nodeSelector: {example.com/pool: dataplane}
      mode: claims
      # Whole cores, so that no other pod runs on a dataplane thread's sibling.
      cpuOptions: [full-pcpus-only]
      # The first core of each socket, for the system and for interrupts.
      reservedCpus: 0,1,12,13
resources:
  - name: example.com/vf
    expose: dra
    nodeSelector: {example.com/pool: dataplane}
    pci: {vendor: 8086, device: 1520}
