"""What an inventory would offer on a machine, as `bayplan devices` prints it."""

import asyncio
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.text import Text

from bayplan.cli.output import Format, console, print_data, printable, table
from bayplan.hardware.catalog import Entry, scan_once
from bayplan.hardware.device import attribute_text, replica_ids
from bayplan.hardware.division import (
    USE_SHARES,
    as_asked_for,
    is_gpu,
    share_problems,
    why_no_groups,
)
from bayplan.hardware.inventory import Inventory
from bayplan.hardware.scan import overlaps, unplaced_warning

ROWS_AT_ONCE = 500


def show_offers(whole: Inventory, labels: Mapping[str, str], sysroot: Path, output: Format) -> bool:
    """Scans and probes every resource, and prints its devices. False if a resource has an error."""
    inventory = whole.for_node(labels)
    entries = asyncio.run(scan_once(inventory, sysroot.absolute()))
    unselected = "its nodeSelector does not match; give labels with --label"
    entries += [
        Entry(replace(resource, expect=0), (), (unselected,))
        for resource in whole.resources
        if all(resource.name != chosen.name for chosen in inventory.resources)
    ]
    notes = [(e.resource.name, note) for e in entries for note in _notes(e, entries)]
    notes += dict.fromkeys((each.resource.name, each.message) for each in overlaps(entries))
    entries = as_asked_for(entries)
    if output in (Format.JSON, Format.YAML):
        _print_rows([row for entry in entries for row in _rows(entry)], output)
        for name, note in notes:
            print(printable(f"{name}: {note}"), file=sys.stderr)
    else:
        _draw(entries, notes, wide=output is Format.WIDE)
    return not any(entry.error for entry in entries)


def _print_rows(rows: list[dict[str, Any]], output: Format) -> None:
    """In pieces: there may be 250,000, and their text as a whole takes much memory."""
    if output is Format.JSON or not rows:
        print_data({"devices": rows}, output)
    else:
        print("devices:")
        for start in range(0, len(rows), ROWS_AT_ONCE):
            print_data(rows[start : start + ROWS_AT_ONCE], output)


def _rows(entry: Entry) -> list[dict[str, Any]]:
    return [
        {
            "resource": entry.resource.name,
            "id": id_,
            "healthy": device.healthy,
            "numa_node": device.numa_node,
            "attributes": dict(device.attributes),
            "health_reason": device.fault,
            "expose": entry.resource.expose,
        }
        for device in entry.devices or ()
        for id_ in replica_ids(device.id, entry.resource.replicas)
    ]


def _notes(entry: Entry, entries: list[Entry]) -> list[str]:
    together = entry.resource.together
    why_empty = why_no_groups(entry.resource, entries) if together else entry.why_empty
    notes = list(filter(None, [entry.error, *entry.notes])) or [why_empty]
    notes += share_problems(entry)
    busy = (each for each in entry.devices or () if each.busy)
    notes += [f"{each.label} is withheld unless a pod holds it: {each.busy}" for each in busy]
    if entry.resource.replicas > 1 and sum(map(is_gpu, entry.devices or ())) > 1:
        notes.append(f"a pod that asks for several replicas may get several GPUs; {USE_SHARES}")
    shortened = [each for each in entry.devices or () if "fullId" in each.attributes]
    notes += [f"{each.id} stands for {each.attributes['fullId']}" for each in shortened]
    return list(filter(None, [*notes, unplaced_warning(entry), entry.shortfall]))


def _draw(entries: list[Entry], notes: list[tuple[str, str]], *, wide: bool) -> None:
    headings = ["RESOURCE", "DOOR", "ID", "REPLICAS", "NUMA", "HEALTH", "GIVES", "ATTRIBUTES"]
    shown = slice(None if wide else -1)
    screen = console()
    screen.print(table(headings[shown], (row[shown] for each in entries for row in _cells(each))))
    notes = notes + [
        (each.resource.name, f"{more:,} more devices are not shown; -o json lists them all")
        for each in entries
        if (more := len(each.devices or ()) - ROWS_AT_ONCE) > 0
    ]
    if notes:
        screen.print()
    for name, note in notes:
        screen.print(Text.assemble((name, "bold"), ": ", printable(note)), soft_wrap=True)


def _cells(entry: Entry) -> Iterator[list[object]]:
    resource = entry.resource
    if not entry.devices:
        nothing = Text("not known" if entry.devices is None else "nothing", "yellow")
        yield [resource.name, resource.expose, nothing, *[""] * 5]
    for device in (entry.devices or ())[:ROWS_AT_ONCE]:
        paths = [each.container_path for each in device.nodes]
        paths += [each.container_path for each in device.mounts]
        yield [
            resource.name,
            resource.expose,
            device.id,
            resource.replicas,
            "-" if device.numa_node is None else device.numa_node,
            Text(printable(device.fault), "red") if device.fault else Text("healthy", "green"),
            " ".join([*paths, *device.cdi_names]) or "-",
            " ".join(
                f"{name}={attribute_text(value)}" for name, value in device.attributes.items()
            ),
        ]
