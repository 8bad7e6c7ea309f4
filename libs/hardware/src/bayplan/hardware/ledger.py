"""The ledger's released import path. It is written in `bayplan.node.ledger`."""

from bayplan.node.ledger.ledger import DoorClosedError, Ledger, door_ledger
from bayplan.node.ledger.records import DeviceKey, Use

__all__ = ["DeviceKey", "DoorClosedError", "Ledger", "Use", "door_ledger"]
