"""`bayplan devices`: what a file would offer on this machine."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from bayplan.cli.output import Format, OutputOption, console, print_data, printable, table
from bayplan.common.errors import ConfigError

if TYPE_CHECKING:
    from bayplan.hardware.scan import Entry

ROWS_AT_ONCE = 500


def devices(
    config: Annotated[
        Path | None,
        typer.Option(
            envvar="BAYPLAN_CONFIG", help="An inventory, or generic-device-plugin's file."
        ),
    ] = None,
    sysroot: Annotated[
        Path, typer.Option(envvar="BAYPLAN_SYSROOT", help="Read host paths under this folder.")
    ] = Path("/"),
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A label of the node. Repeatable.")
    ] = None,
    device: Annotated[
        list[str] | None, typer.Option(help="A device in generic-device-plugin's form. Repeatable.")
    ] = None,
    domain: Annotated[str, typer.Option(help="The domain of those; squat.ai if not given.")] = "",
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the inventory's JSON Schema instead.")
    ] = False,
    output: OutputOption = Format.TABLE,
) -> None:
    """Show what an inventory would offer on this machine, and why a resource matches nothing."""
    import asyncio

    from bayplan.common.logs import configure_logging
    from bayplan.hardware.catalog import Entry, scan_once
    from bayplan.hardware.configuration import load_configuration
    from bayplan.hardware.division import as_asked_for
    from bayplan.hardware.scan import overlaps

    if schema:
        _print_schema()
        return
    if bare := [each for each in label or () if "=" not in each]:
        raise ConfigError(f"--label: write {bare[0]!r} as KEY=VALUE")
    if not config and not device:
        raise ConfigError("name an inventory with --config FILE")
    if not sysroot.is_dir():
        raise ConfigError(f"--sysroot: {sysroot} is not a folder")
    configure_logging("cli", "warning")
    whole = load_configuration(config, device or (), domain)
    inventory = whole.for_node(dict(each.partition("=")[::2] for each in label or ()))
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
    if any(entry.error for entry in entries):
        raise typer.Exit(1)


def _print_schema() -> None:
    from bayplan.hardware.schema import inventory_schema

    try:
        print(json.dumps(inventory_schema(), indent=2))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _print_rows(rows: list[dict[str, Any]], output: Format) -> None:
    """In pieces: there may be 250,000, and their text as a whole takes much memory."""
    if not rows:
        print_data({"devices": []}, output)
    elif output is Format.JSON:
        json.dump({"devices": rows}, sys.stdout, indent=2)
        print(flush=True)
    else:
        print("devices:")
        for start in range(0, len(rows), ROWS_AT_ONCE):
            print_data(rows[start : start + ROWS_AT_ONCE], output)


def _rows(entry: "Entry") -> list[dict[str, Any]]:
    from bayplan.hardware.device import replica_ids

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


def _notes(entry: "Entry", entries: list["Entry"]) -> list[str]:
    from bayplan.hardware.division import USE_SHARES, is_gpu, share_problems, why_no_groups
    from bayplan.hardware.scan import unplaced_warning

    together = entry.resource.together
    why_empty = why_no_groups(entry.resource, entries) if together else entry.why_empty
    notes = list(filter(None, [entry.error, *entry.notes])) or [why_empty]
    notes += share_problems(entry)
    if entry.resource.replicas > 1 and sum(map(is_gpu, entry.devices or ())) > 1:
        notes.append(f"a pod that asks for several replicas may get several GPUs; {USE_SHARES}")
    shortened = [each for each in entry.devices or () if "fullId" in each.attributes]
    notes += [f"{each.id} stands for {each.attributes['fullId']}" for each in shortened]
    return list(filter(None, [*notes, unplaced_warning(entry), entry.shortfall]))


def _draw(entries: list["Entry"], notes: list[tuple[str, str]], *, wide: bool) -> None:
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


def _cells(entry: "Entry") -> Iterator[list[object]]:
    from bayplan.hardware.device import attribute_text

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
