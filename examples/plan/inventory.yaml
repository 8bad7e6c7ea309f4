# The devices of the made-up server that `--sysroot example` shows.
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement:
  mode: all
resources:
  - name: example.com/gpu
    pci: {vendor: fff0, device: 0001}
  - name: example.com/nic
    pci: {vendor: fff0, device: 0002}
