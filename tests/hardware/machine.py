"""What the guest has: 2 sockets of 2 cores of 2 threads, two NUMA nodes and an IOMMU.

On node 1 are two disks, two igb cards that can make seven VFs each, and a USB controller. An e1000e
is cabled to the first igb, and two CAN cards share a bus. No cable leads out of the machine.
"""

NODE_CPUS = {0: {0, 1, 2, 3}, 1: {4, 5, 6, 7}}
QMP_PORT = "qmp"
BOOT_MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p"),
    *("overlay", "bridge", "veth"),
)
MODULES = (
    *("xhci_pci", "ftdi_sio", "usbhid", "hid_generic", "evdev"),
    *("igb", "igbvf", "e1000e", "vfio_pci", "vfio_iommu_type1", "kvaser_pci", "can_raw", "vcan"),
    *("rdma_rxe", "crc32_generic"),
)
"""What udev or a case can load, with all that these depend on. The guest has no others."""
KERNEL_ARGUMENTS = (
    *("console=ttyS0", "loglevel=1", "intel_iommu=on", "iommu=pt"),
    # A kernel fault would otherwise hang the guest until its time limit.
    *("oops=panic", "panic=-1"),
    # An NMI makes a guest that has hung print its log, and the stacks of its CPUs and its tasks.
    *("unknown_nmi_panic", "panic_print=0x61"),
    # The kernel must not move pages by itself, or it would do the ORM's work.
    "numa_balancing=disable",
    # Emulated CPUs stall on a busy host, and the kernel would then fall back on a very slow clock.
    *("tsc=reliable", "no_timer_check", "nowatchdog"),
    *("mitigations=off", "init_on_alloc=0", "audit=0", "norandmaps"),
)


def qemu_arguments(logs, folder):
    """The socket `folder`/monitor takes commands as people type them."""
    qmp_socket = folder / "qmp"
    arguments = [
        *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
        # Without RDRAND the kernel must gather entropy from timers, for Python's first read of it.
        *("-machine", "q35", "-accel", "tcg", "-cpu", "Nehalem,+rdrand"),
        *("-smp", "8,sockets=2,cores=2,threads=2", "-m", "4G"),
        *("-fsdev", "local,id=host,path=/,readonly=on,security_model=none,multidevs=remap"),
        *("-fsdev", f"local,id=logs,path={logs},security_model=none"),
        *("-netdev", "hubport,id=igb,hubid=0", "-netdev", "hubport,id=e1000e,hubid=0"),
        *("-netdev", "hubport,id=igb2,hubid=1"),
        *("-object", "can-bus,id=can"),
        *("-monitor", f"unix:{folder}/monitor,server=on,wait=off"),
        # QEMU's monitor is wired to a port of the guest, so that a case can plug devices.
        *("-chardev", f"socket,id=monitor,path={qmp_socket},server=on,wait=off"),
        *("-qmp", "chardev:monitor"),
        *("-chardev", f"socket,id=to-monitor,path={qmp_socket},reconnect-ms=500"),
    ]
    for node, cpus in NODE_CPUS.items():
        arguments += ["-object", f"memory-backend-ram,id=memory{node},size=2G"]
        arguments += [
            "-numa",
            f"node,nodeid={node},cpus={min(cpus)}-{max(cpus)},memdev=memory{node}",
        ]
    for disk in (1, 2):
        arguments += ["-blockdev", f"null-co,node-name=disk{disk},size=1048576,read-zeroes=on"]
    devices = [
        "intel-iommu,intremap=on",
        "virtio-9p-pci,fsdev=host,mount_tag=host,bus=pcie.0",
        "virtio-9p-pci,fsdev=logs,mount_tag=logs,bus=pcie.0",
        "virtio-serial-pci,bus=pcie.0,max_ports=2",
        f"virtserialport,chardev=to-monitor,name={QMP_PORT}",
        "pxb-pcie,id=far,bus_nr=128,numa_node=1,bus=pcie.0",
        *(f"pcie-root-port,id=port{number},bus=far,chassis={number}" for number in range(1, 6)),
        "virtio-blk-pci,drive=disk1,bus=port1",
        "virtio-blk-pci,drive=disk2,bus=port2",
        "igb,id=pf,bus=port3,netdev=igb,romfile=",
        "qemu-xhci,id=xhci,bus=port4,p2=8,p3=8",
        "igb,id=pf2,bus=port5,netdev=igb2,romfile=",
        "pcie-root-port,id=near,bus=pcie.0,chassis=6",
        "e1000e,id=peer,bus=near,netdev=e1000e,romfile=",
        "pcie-pci-bridge,id=old,bus=pcie.0",
        "kvaser_pci,canbus=can,bus=old,addr=1",
        "kvaser_pci,canbus=can,bus=old,addr=2",
    ]
    return arguments + [word for device in devices for word in ("-device", device)]
