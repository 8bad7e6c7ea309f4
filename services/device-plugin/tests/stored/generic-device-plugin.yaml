devices:
  - name: serial
    groups:
      - paths: [{path: /dev/ttyUSB*, mountPath: /dev/serial/}]
      - paths: [{path: " /dev/ttyACM[0-9] ", permissions: rw}]
  - name: fuse
    groups:
      - {count: 2, paths: [{path: /dev/fuse}]}
  - name: capture
    groups:
      - paths:
          - {path: /dev/snd/controlC*, mountPath: /dev/snd/controlC0}
          - {path: /dev/snd/timer, limit: 10}
          - {path: /dev/snd/absent, optional: true}
          - {path: /usr/share/alsa, type: Mount, readOnly: true, limit: 2}
  - name: shortest
    groups:
      - paths: [{path: /dev/ttyUSB*}, {path: /dev/fuse, limit: 0}]
  - name: folder
    groups:
      - paths: [{path: /dev/snd}]
  - name: link
    groups:
      - paths: [{path: /dev/serial/by-id/*}]
  - name: absent
    groups:
      - paths: [{path: /dev/fuse}, {path: /dev/absent}]
      - paths: [{path: /dev/absent, optional: true}]
  - name: usb
    groups:
      - count: 2
        usb: [{vendor: "1A86", product: "7523", serial: B2}, {vendor: "046d", product: "825"}]
