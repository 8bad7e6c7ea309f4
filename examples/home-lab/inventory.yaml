apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  # The by-id link names this very stick, on whichever port or node it is plugged in.
  - name: example.com/zigbee
    expose: dra
    paths:
      - path: /dev/serial/by-id/usb-ITead_Sonoff_Zigbee_3.0_USB_Dongle_Plus_*
        containerPath: /dev/zigbee
        uid: 1000
    # A running container cannot be given a new device node, so its pod is replaced.
    onLoss: {action: evict, after: 10s}

  # Up to four pods transcode on each GPU.
  - name: example.com/video
    expose: dra
    replicas: 4
    paths:
      - {path: /dev/dri/renderD*, fileMode: "0666"}

  - name: example.com/kvm
    expose: dra
    replicas: 10
    paths:
      - {path: /dev/kvm, fileMode: "0666"}
