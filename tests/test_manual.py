"""The manual's links lead somewhere, and it names every flag and every reference name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from bayplan.sandbox.options import SERVICES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def guide_and_reference(name):
    return "".join(page.read_text() for page in ROOT.glob(f"docs/**/{name}.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_readme_shows_the_inventory_that_it_installs():
    [shown] = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    installed = (ROOT / "examples/install/inventory.yaml").read_text()
    assert yaml.safe_load(shown) == yaml.safe_load(installed)


@pytest.mark.parametrize("service", SERVICES)
def test_every_flag_is_described(service):
    command = [sys.executable, "-m", "bayplan.common.launch", service, "--help"]
    usage = subprocess.check_output(command, text=True)
    flags = set(re.findall(r"^  (--[\w-]+)", usage, re.MULTILINE)) - {"--version"}
    pages = guide_and_reference(service) + guide_and_reference("services")
    assert "--node-name" in flags
    assert flags - set(re.findall(r"--[\w-]+", pages)) == set()


@pytest.mark.parametrize("service", SERVICES)
def test_every_reference_name_has_its_place(service, shared_data):
    listing = (shared_data / f"reference-apis/{service}.txt").read_text()
    names = set(re.findall(r"^\W*(?:func|type) (?:\(.*?\) )?([A-Z]\w+)", listing, re.MULTILINE))
    table = guide_and_reference(service).partition("## Reference names")[2]
    assert names
    assert names - set(re.findall(r"\w+", table)) == set()
