"""A machine as reports carry it."""

from dataclasses import asdict

from bayplan.api.report.v1 import types_pb2
from bayplan.hardware.topology import Cpu, Machine, NumaNode


def machine_message(machine: Machine) -> types_pb2.Machine:
    return types_pb2.Machine(
        cpus=[types_pb2.Cpu(**asdict(cpu)) for cpu in machine.cpus],
        numa_nodes=[
            types_pb2.NumaNode(
                id=node.id,
                memory_capacity={"memory": node.memory_bytes, **node.huge_pages},
                distances=node.distances,
            )
            for node in machine.numa_nodes
        ],
        cpu_model=machine.cpu_model,
        cpu_vendor=machine.cpu_vendor,
        offline_cpus=sorted(machine.offline_cpus),
    )


def machine_of(message: types_pb2.Machine) -> Machine:
    """The reverse of `machine_message`."""
    return Machine(
        cpus=tuple(
            Cpu(
                id=cpu.id,
                core=cpu.core,
                socket=cpu.socket,
                numa_node=cpu.numa_node if cpu.HasField("numa_node") else None,
                l3=cpu.l3 if cpu.HasField("l3") else None,
                efficiency=cpu.efficiency,
                isolated=cpu.isolated,
            )
            for cpu in message.cpus
        ),
        numa_nodes=tuple(
            NumaNode(
                id=node.id,
                memory_bytes=node.memory_capacity.get("memory", 0),
                huge_pages={k: size for k, size in node.memory_capacity.items() if k != "memory"},
                distances=dict(node.distances),
            )
            for node in message.numa_nodes
        ),
        cpu_model=message.cpu_model,
        cpu_vendor=message.cpu_vendor,
        offline_cpus=frozenset(message.offline_cpus),
    )
