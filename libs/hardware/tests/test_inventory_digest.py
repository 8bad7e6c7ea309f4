"""The digest by which `bayplan status` tells whether a service has seen an edit."""

from bayplan.common.settings import NodeServiceSettings
from bayplan.hardware.inventory.live import file_digest, live_inventory

GOOD = b"apiVersion: bayplan.dev/v1alpha1\nkind: Inventory\n"


async def test_it_follows_every_edit_also_a_comment_or_one_that_is_refused(tmp_path):
    (config := tmp_path / "inventory.yaml").write_bytes(GOOD)
    settings = NodeServiceSettings(config=config, state_dir=tmp_path / "state", node_name="n")
    async with live_inventory("orm", settings, None, resources=False) as in_force:
        for content in (GOOD, GOOD + b"# a note\n", GOOD + b"odd: 1\n", GOOD + b"odd: 2\n", GOOD):
            config.write_bytes(content)
            seen = await in_force.until(lambda now, new=content: now.digest == file_digest(new))
            assert bool(seen.error) == (b"odd" in content)
