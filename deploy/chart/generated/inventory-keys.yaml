# Written by `make chart` from deploy/../docs/inventory.schema.json. Edit that, not this.
keys:
  $schema: {}
  apiVersion:
    enum: [bayplan.dev/v1alpha1]
  kind:
    enum: [Inventory]
  metadata: {}
  placement:
    keys:
      allowPodPolicy: {}
      cpuOptions:
        enum: [full-pcpus-only, distribute-cpus-across-numa, distribute-cpus-across-cores, prefer-align-cpus-by-uncorecache]
      interrupts:
        enum: [leave, steer]
      mode:
        enum: [observe, annotated, all, claims]
      onRefusal:
        enum: [wait, evict]
        keys:
          action:
            enum: [wait, evict]
          after: {}
      overrides:
        keys:
          allowPodPolicy: {}
          cpuOptions:
            enum: [full-pcpus-only, distribute-cpus-across-numa, distribute-cpus-across-cores, prefer-align-cpus-by-uncorecache]
          interrupts:
            enum: [leave, steer]
          mode:
            enum: [observe, annotated, all, claims]
          nodeSelector: {}
          onRefusal:
            enum: [wait, evict]
            keys:
              action:
                enum: [wait, evict]
              after: {}
          preferClosestNumaNodes: {}
          reservedCpus: {}
          reservedMemory:
            keys:
              limits: {}
              numaNode: {}
            required: [numaNode]
          topologyPolicy:
            enum: [none, best-effort, restricted, single-numa-node, numeric]
          topologyScope:
            enum: [container, pod]
        required: [nodeSelector]
      preferClosestNumaNodes: {}
      reservedCpus: {}
      reservedMemory:
        keys:
          limits: {}
          numaNode: {}
        required: [numaNode]
      topologyPolicy:
        enum: [none, best-effort, restricted, single-numa-node, numeric]
      topologyScope:
        enum: [container, pod]
  resources:
    keys:
      attributes: {}
      cdi:
        keys:
          folders: {}
          kind: {}
          names: {}
        required: [kind]
      count:
        keys:
          number: {}
          prefix: {}
        required: [number]
      deviceClass: {}
      env: {}
      expect: {}
      expose:
        enum: [device-plugin, dra]
      extendedResource: {}
      memory: {}
      name: {}
      net:
        keys:
          linkHealth: {}
          name: {}
        required: [name]
      network:
        keys:
          allowedAddresses: {}
          bitrate: {}
          interface: {}
          mtu: {}
      nodeSelector: {}
      nvml:
        keys:
          ignoredXids: {}
          kind: {}
          library: {}
          recoverAfter: {}
      onLoss:
        enum: [wait, evict]
        keys:
          action:
            enum: [wait, evict]
          after: {}
      paths:
        keys:
          containerPath: {}
          fileMode: {}
          gid: {}
          group:
            keys:
              containerPath: {}
              fileMode: {}
              gid: {}
              mount: {}
              optional: {}
              path: {}
              permissions: {}
              readOnly: {}
              shared: {}
              uid: {}
          mount: {}
          optional: {}
          path: {}
          permissions: {}
          readOnly: {}
          shared: {}
          uid: {}
      pci:
        keys:
          address: {}
          allFunctions: {}
          allowUplink: {}
          bind: {}
          class: {}
          device: {}
          driver: {}
          fileMode: {}
          gid: {}
          interface: {}
          linkHealth: {}
          permissions: {}
          physicalFunction: {}
          uid: {}
          vendor: {}
          vfs: {}
      probe:
        keys:
          command: {}
          interval: {}
          timeout: {}
        required: [command]
      replicas: {}
      shares: {}
      together: {}
      usb:
        keys:
          containerPath: {}
          fileMode: {}
          gid: {}
          nodes:
            enum: [tty, hidraw, video, sound, cdc-wdm, input, usb, all]
          permissions: {}
          port: {}
          product: {}
          serial: {}
          uid: {}
          vendor: {}
    required: [name]
    sources: [paths, usb, pci, net, cdi, nvml, count, together]
required: [apiVersion, kind]
