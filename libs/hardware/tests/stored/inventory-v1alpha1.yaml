apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement:
  mode: all
  reservedCpus: 0-1
  overrides:
    - nodeSelector: {pool: ml}
      topologyPolicy: restricted
resources:
  - name: example.com/fuse
    paths: [/dev/fuse]
    replicas: 10
    env: {FUSE: "{path}"}
    attributes: {rack: 7, fast: true, code: 007, name: "é 😀"}
    probe: {command: [test, -e, "{path}"], interval: 30s, timeout: 500ms}
  - name: example.com/capture
    paths:
      - group:
          - {path: /dev/snd/controlC*, containerPath: /dev/snd/controlC0, permissions: rwm}
          - {path: /dev/snd/pcmC*D0c, optional: true, uid: 1000, gid: 29}
          - {path: /dev/snd/timer, shared: true, optional: true}
          - {path: /usr/share/alsa, mount: true, readOnly: true, optional: true}
  - name: example.com/camera
    usb: {vendor: 046d, product: 0825, port: 1-3, nodes: [video]}
  - name: example.com/zigbee
    usb: {vendor: 1a86, serial: 1e10, containerPath: /dev/zigbee, fileMode: 0660}
  - name: example.com/vf
    expose: dra
    pci:
      vendor: 8086
      device: [1520, 154c]
      class: 0200
      driver: vfio-pci
      physicalFunction: eth0
      address: 3b:10.1
      linkHealth: false
  - name: example.com/npu
    expose: dra
    deviceClass: npu
    cdi: {kind: acme.com/npu, names: [0, 1], folders: [/etc/cdi]}
  - name: example.com/gpu
    nodeSelector: {pool: [ml, render]}
    nvml: {ignoredXids: [13, 31], recoverAfter: 10m}
  - name: example.com/slot
    count: {number: 4, prefix: slot}
  - name: acn.azure.com/vnet-nic
    count: nodeinfo
