"""The inventory as people save it, their mistakes, and its limits."""

import codecs
import json
import random
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from bayplan.common.documents import MAX_BYTES, parse_values
from bayplan.common.errors import ConfigError
from bayplan.hardware.inventory import load_inventory
from bayplan.hardware.inventory.placement import CPU_OPTION_CONFLICTS
from bayplan.hardware.scan import scan_inventory
from bayplan.hardware.schema import inventory_schema
from bayplan.hardware.source import BUILT_IN
from testkit.devices import HEADER, inventory_text, mutated

ROOT = Path(__file__).parents[3]
EVERY_KEY = (Path(__file__).parent / "stored/inventory-v1alpha1.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "i.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_inventory(path)

    return load


def as_json(text, **options):
    return json.dumps(parse_values(text.encode(), "")[0].data(), **options)


def test_the_stored_inventory_keeps_its_meaning(load):
    inventory = load(EVERY_KEY)
    found = {each.name.partition("/")[2]: each for each in inventory.resources}
    assert (found["camera"].source.vendor, found["camera"].source.product) == (("046d",), ("0825",))
    assert (found["zigbee"].source.serial, found["zigbee"].source.file_mode) == (("1e10",), 0o660)
    assert found["vf"].source.class_ == ("0200",)
    assert found["vf"].source.address == ("0000:3b:10.1",)
    assert (found["vf"].expose, found["vf"].class_name) == ("dra", "vf.example.com")
    assert (found["fuse"].replicas, found["fuse"].probe.interval) == (10, 30)
    assert found["fuse"].attributes == {"rack": 7, "fast": True, "code": "007", "name": "é 😀"}
    assert found["vnet-nic"].source.number == "nodeinfo"
    assert inventory.for_node({"pool": "ml"}).placement.topology_policy == "restricted"
    assert inventory.for_node({}).placement.topology_policy == "best-effort"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: f"---\n{text}---\n# The end.\n",
        lambda text: text.replace("\n", "  \n").rstrip(),
        as_json,
        lambda text: as_json(text, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_every_way_of_saving_gives_the_same_inventory(load, save):
    assert load(save(EVERY_KEY)) == load(EVERY_KEY)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *[(same, same) for same in ("0825", "0403", "1e10", "8086", "0000", "0b05")],
        *[(other, "046d") for other in ("046D", "0x046d", "0X046D", "'046d'", "46d", "[046d]")],
        ("403", "0403"),
        ("0x0403", "0403"),
    ],
)
def test_hex_ids_are_never_numbers(load, written, meant):
    inventory = load(inventory_text(f"name: a.io/b, usb: {{vendor: {written}}}"))
    assert inventory.resources[0].source.vendor == (meant,)


@pytest.mark.parametrize("short", ["/dev/a", "[/dev/a]", "{path: /dev/a}", "[{path: /dev//a}]"])
def test_one_item_needs_no_list(load, short):
    [entry] = load(inventory_text(f"name: a.io/b, paths: {short}")).resources[0].source.entries
    assert entry.path == "/dev/a"


def test_anchors_and_merges(load):
    text = "resources:\n- &a {name: a.io/a, count: 1, replicas: 3}\n- {<<: *a, name: a.io/b}"
    resources = load(HEADER + text).resources
    assert [(each.name, each.replicas) for each in resources] == [("a.io/a", 3), ("a.io/b", 3)]


@pytest.mark.parametrize(
    ("resource", "message"),
    [
        ("name: a.io/b, path: [/dev/a]", "unknown key 'path'; did you mean 'paths'?"),
        ("name: a.io/b, usb: {vendr: 1}", "resources[1].usb: unknown key 'vendr'; did you mean"),
        ("name: a.io/b, count: 1, count: 2", "'count' is already set on line 5; keep only one"),
        ("name: a.io/a, count: 1", "duplicate name: a.io/a is also defined at"),
        ("name: serial, count: 1", "needs a domain; write it like example.com/serial"),
        ("name: A.io/b, count: 1", "must be a lower-case DNS name"),
        ("name: kubernetes.io/b, count: 1", "use your own"),
        ("name: a.io/b-, count: 1", "a letter or digit at each end"),
        ("name: a.io/b_c, count: 1, expose: dra", "or set deviceClass"),
        ("count: 1", "add the key 'name'"),
        ("name: a.io/b", "needs a source; add one of paths, usb"),
        ("name: a.io/b, count: 1, nvml: {}", "keep only one source out of count and nvml"),
        ("name: a.io/b, count: 1, expose: DRA", "did you mean 'dra'?"),
        ("name: a.io/b, count: -1", "must be a whole number or the word nodeinfo"),
        ("name: a.io/b, count: 1000000000", "above the limit of 100,000"),
        ("name: a.io/b, count: 1, replicas: 1000000000", "replicas must be from 1 to 100,000"),
        ("name: a.io/b, count: 1, replicas: 0", "replicas must be from 1 to 100,000"),
        ("name: a.io/b, paths: ", "give either a path, such as /dev/ttyUSB*, or a group"),
        ("name: a.io/b, paths: [ttyUSB0]", "is not an absolute path"),
        ("name: a.io/b, paths: [{path: /a, permissions: rx}]", "letters out of r, w and m"),
        ("name: a.io/b, paths: [{path: /a, uid: 4294967296}]", "too large for a user"),
        ("name: a.io/b, paths: [{group: [/a], optional: true}]", "onto the group's paths"),
        ("name: a.io/b, usb: {vendor: '1a86:7523'}", "write it like 046d"),
        ("name: a.io/b, pci: {}", "would match every PCI device"),
        ("name: a.io/b, cdi: nvidia", "write it like nvidia.com/gpu"),
        ("name: a.io/b, count: 1, env: {A: {id}}", "quote it if it is text"),
        ("name: a.io/b, count: 1, probe: {command: [a], timeout: 0}", "longer than zero"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(load, resource, message):
    with pytest.raises(ConfigError, match=rf"i\.yaml:5: .*{re.escape(message)}"):
        load(inventory_text("name: a.io/a, count: 1", resource))


def alias_bomb(leaf, levels):
    lines = (f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(levels))
    return "\n".join([f"{HEADER}metadata:", f"  a0: &a0 {leaf}", *lines])


REFUSED = {
    "is empty; start it with": "# Nothing yet.\n",
    "a second document": f"{HEADER}---\n{HEADER}",
    "indent with spaces, not tabs": f"{HEADER}resources:\n\t- name: a\n",
    "remove the lines of backquotes": f"```yaml\n{HEADER}```",
    "start a comment with #": '{\n  // Ours.\n  "kind": "Inventory"\n}',
    "context; start a comment with #": '// Exported.\n{\n  "kind": "Inventory"\n}',
    "replace the non-breaking space": HEADER.replace(" ", "\xa0", 1),
    "put a pattern with brackets in quotes": f"{HEADER}resources:\n- paths: [/dev/tty[0-9]]",
    "save the file as UTF-8": f"{HEADER}# é".encode("latin-1"),
    "larger than the limit of 8 MiB": HEADER + "#" * MAX_BYTES,
    "nested more than 64 levels deep": "[" * 65 + "]" * 65,
    "nested more than|maximum nesting": "[" * 100_000,
    "more than 500,000 values": alias_bomb("a", 30),
    "counting what aliases repeat": alias_bomb("a" * 1_000_000, 3),
    "names no anchor": "a: &a [*a]",
    "more than 1,000 resources": inventory_text(*["name: a.io/b"] * 1001),
    "over 4,096 characters long": inventory_text(
        f"name: a.io/b, count: 1, probe: {{command: a, timeout: {'1' * 1_000_000}x}}"
    ),
    "unknown key 'k0'": inventory_text(", ".join(f"k{n}: 1" for n in range(20_000))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_past_the_limits_is_refused(load, message):
    with pytest.raises(ConfigError, match=message):
        load(REFUSED[message])


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ("count: 2, replicas: 100000", r"200,000 ids in 5\.1 MiB"),
        ("count: 1000, replicas: 100000, expose: dra", "more than 250,000 ids"),
    ],
)
def test_a_list_that_is_too_long_is_refused(sysroot, keys, size):
    with pytest.raises(ConfigError, match=rf"yaml:4: .* would have {size}; .* lower replicas"):
        sysroot.scan(keys)


def test_the_ids_of_all_resources_are_limited_too(load, sysroot):
    counts = [f"name: a.io/r{n}, count: 100000, expose: dra" for n in range(20)]
    with pytest.raises(ConfigError, match=r"yaml:6: a\.io/r2 would bring the node to more than"):
        load(inventory_text(*counts))
    apart = [f"{each}, nodeSelector: {{pool: p{n}}}" for n, each in enumerate(counts)]
    assert len(load(inventory_text(*apart)).resources) == 20
    sysroot.touch(*(f"/dev/d{n}" for n in range(20)))
    shared = [f"name: a.io/r{n}, paths: /dev/d{n}, replicas: 100000" for n in range(20)]
    with pytest.raises(ConfigError, match=r"a\.io/r2 would bring the node to more than 250,000"):
        sysroot.scan("count: 1", *shared)


@pytest.mark.parametrize("section", ["{KEYS}", "{overrides: [{nodeSelector: {a: b}, KEYS}]}"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *[(f"cpuOptions: [{a}, {b}]", "cannot be used together") for a, b in CPU_OPTION_CONFLICTS],
        ("reservedMemory: [{numaNode: 0, limits: {hugepages-0: 1Gi}}]", "the size of a page"),
        ("reservedCpus: 7-1", "7-1"),
        ("onRefusal: {action: evict, after: soon}", "soon"),
    ],
)
def test_a_mistake_in_placement_is_found_at_load_on_every_node(load, section, keys, message):
    with pytest.raises(ConfigError, match=rf"i\.yaml:3: placement.*{message}"):
        load(f"{HEADER}placement: {section.replace('KEYS', keys)}")


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("wait", None), ("{after: 5s}", None), ("evict", 30), ("{action: evict, after: 2m}", 120)],
)
def test_eviction_is_opt_in(load, written, seconds):
    text = inventory_text(f"name: a.io/b, count: 1, onLoss: {written}")
    inventory = load(f"{text}placement: {{onRefusal: {written}}}").for_node({})
    assert inventory.resources[0].on_loss.evict_after == seconds
    assert inventory.placement.on_refusal.evict_after == seconds


def test_two_resources_may_not_claim_one_device_by_any_name(sysroot):
    sysroot.plug("1-2", 7, below=["ttyUSB0/tty/ttyUSB0"])
    sysroot.link("/dev/stick", "ttyUSB0")
    for other in ("paths: /dev/stick", "usb: {vendor: 1a86}, expose: dra"):
        with pytest.raises(ConfigError, match=r"yaml:5: .*yaml:4\) both claim /dev/ttyUSB0; narr"):
            sysroot.scan("paths: /dev/ttyUSB*", f"name: example.com/other, {other}")


def test_one_name_may_differ_by_node(load):
    inventory = load(
        inventory_text(
            "name: a.io/b, count: 1, nodeSelector: {size: small}",
            "name: a.io/b, count: 8, nodeSelector: {size: [large, huge], gpu: '*'}",
        )
    )

    def counts(**labels):
        return [each.source.number for each in inventory.for_node(labels).resources]

    assert counts(size="small") == [1]
    assert counts(size="huge", gpu="") == [8]
    assert counts(size="huge") == counts() == []


def test_fuzzed_inventories_are_read_or_refused(load, sysroot):
    sysroot.touch("/dev/fuse", "/dev/snd/controlC0", "/dev/snd/pcmC0D0c")
    sysroot.plug("1-2", 7, serial="1e10", below=["ttyUSB0/tty/ttyUSB0"])
    chance, read = random.Random(1), 0
    seeds = [EVERY_KEY.replace("nvml:", "count: 1 #"), as_json(EVERY_KEY).replace("nvml", "cdi")]
    for _ in range(600):
        try:
            inventory = load(mutated(chance.choice(seeds).encode(), chance))
            entries = scan_inventory(inventory.for_node({"pool": "ml"}), sysroot.root)
        except ConfigError:
            continue
        assert not [entry.error for entry in entries if entry.error]
        read += 1
    assert 20 < read < 580


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/inventory.schema.json").read_text())
    assert published == inventory_schema(), "bayplan devices --schema > docs/inventory.schema.json"


def test_the_schema_takes_every_key_and_catches_slips():
    jsonschema.Draft7Validator.check_schema(inventory_schema())
    validator = jsonschema.Draft7Validator(inventory_schema())
    validator.validate(yaml.safe_load(EVERY_KEY))
    for slip in (
        "name: a.io/b",
        "name: b, count: 1",
        "name: a.io/b, count: 1, nvml: {}",
        "name: a.io/b, count: 1, replicas: 1000000000",
        "name: a.io/b, usb: {vendor: 1, prodct: 2}",
        "name: a.io/b, paths: [{group: [{path: /a, mount: maybe}]}]",
    ):
        assert not validator.is_valid(yaml.safe_load(inventory_text(slip))), slip


@pytest.mark.parametrize("folder", ["docs", "docs/reference"])
@pytest.mark.parametrize("page", ["inventory.md", "migrating.md"])
def test_the_manuals_examples_are_valid(load, folder, page):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / folder / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        if example.startswith("exactly:"):
            continue  # A claim's request.
        part = f"resources:\n{example}" if example.startswith("- ") else example
        whole = HEADER + part.removeprefix(HEADER)
        assert load(whole) != load(HEADER)
        jsonschema.validate(yaml.safe_load(whole), inventory_schema())


def keys_and_words(schema):
    """Every key that a schema takes, at any depth, and every word of a fixed choice."""
    keys, words = set(schema.get("properties", ())), set(schema.get("enum", ()))
    for part in (*schema.get("properties", {}).values(), *schema.get("anyOf", ())):
        keys, words = map(set.union, (keys, words), keys_and_words(part))
    if "items" in schema:
        keys, words = map(set.union, (keys, words), keys_and_words(schema["items"]))
    return keys, words


def reference_sections():
    """The text under each heading. A source's heading is its key."""
    text = re.sub(r"```.*?```", "", (ROOT / "docs/reference/inventory.md").read_text(), flags=re.S)
    return dict(re.findall(r"^#+ (.*)\n((?:(?!#).*\n)*)", text, re.MULTILINE))


def keys_in_tables(*texts):
    cells = re.findall(r"^\| (.*?) \|", "".join(texts), re.MULTILINE)
    return {key for cell in cells for key in re.findall("`(.*?)`", cell)}


def test_the_reference_has_a_row_for_every_key_and_for_no_other():
    schema, under = inventory_schema(), reference_sections()
    resource = schema["properties"]["resources"]["items"]["properties"]
    common = {"properties": {key: resource[key] for key in resource.keys() - set(BUILT_IN)}}
    remedy, access = under["onLoss and onRefusal"], under["Sources"].partition("| Key |")[2]
    assert keys_in_tables(under["The file"]) == schema["properties"].keys()
    assert keys_in_tables(under["Sources"]) >= set(BUILT_IN)
    for part, texts in [
        (common, [under["A resource"], under["Probes"], under["network"], remedy]),
        (schema["properties"]["placement"], [under["Placement"], "| `nodeSelector` |\n", remedy]),
        *[(resource[name], [under[name], access]) for name in ("paths", "usb", "pci")],
        *[(resource[name], [under[name]]) for name in set(BUILT_IN) - {"paths", "usb", "pci"}],
    ]:
        keys, words = keys_and_words(part)
        assert keys_in_tables(*texts) == keys
        assert words <= set(re.findall(r"[-\w]+", "".join(texts)))


def test_the_example_of_node_pools_reserves_only_in_its_pool():
    inventory = load_inventory(ROOT / "examples/inventory/pools.yaml")
    general, pool = (inventory.for_node(each) for each in ({}, {"example.com/pool": "gpu"}))
    assert (general.placement.reserved_cpus, general.placement.reserved_memory) == (None, ())
    assert pool.placement.reserved_cpus == {0, 8, 16, 24}
    assert [each.limits["memory"] >> 30 for each in pool.placement.reserved_memory] == [4, 2]
    assert (len(general.resources), len(pool.resources)) == (1, 2)
