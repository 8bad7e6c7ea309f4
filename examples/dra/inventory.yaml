# Simulated hardware. The two simulated sources come from the package in simulated/.
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  - name: example.com/gpu
    expose: dra
    simulatedGpu: {}
  - name: example.com/nic
    expose: dra
    count: 1
    # The pci source finds a real NIC's root by itself.
    attributes: {simulated: true, pcieRoot: "pci0000:80"}
  - name: example.com/fpga
    expose: dra
    simulatedFpga:
      bitstreams:
        aes: /opt/bitstreams/aes-1.2.bit
        resnet: /opt/bitstreams/resnet-50.bit
