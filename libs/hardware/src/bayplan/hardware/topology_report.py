"""A machine as reports carry it."""

from bayplan.api.report.v1 import types_pb2
from bayplan.hardware.topology import Machine

__all__ = ["machine_message"]


def machine_message(machine: Machine) -> types_pb2.Machine:
    return types_pb2.Machine(
        cpus=[
            types_pb2.Cpu(
                id=cpu.id,
                core=cpu.core,
                socket=cpu.socket,
                numa_node=cpu.numa_node,
                l3=cpu.l3,
                efficiency=cpu.efficiency,
                isolated=cpu.isolated,
            )
            for cpu in machine.cpus
        ],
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
