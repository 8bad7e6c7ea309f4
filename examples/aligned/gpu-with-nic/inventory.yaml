apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement: {mode: claims}
resources:
  - name: example.com/gpu
    expose: dra
    pci: {vendor: 1002, class: "03"}
  - name: example.com/vf
    expose: dra
    pci: {vendor: 8086, device: 1520}
