"""The fixtures that every case in the guest can ask for."""

import pytest

from hardware.lab import Card, Sticks, load, sh
from testkit.fixtures import short_tmp

__all__ = ["peer", "pf", "short_tmp", "sticks"]


@pytest.fixture
def sticks():
    sticks = Sticks()
    yield sticks
    sticks.unplug_all()


@pytest.fixture
def pf():
    """The first igb card, with its link up and no VFs."""
    load("igbvf")
    card, _ = Card.driven_by("igb")
    card.raise_link()
    yield card
    card.make_vfs(0)


@pytest.fixture
def peer():
    """The address of the e1000e card, which is cabled to the igb and its VFs."""
    [card] = Card.driven_by("e1000e")
    card.raise_link()
    sh(f"ip address replace 192.0.2.1/24 dev {card.interface}")
    return "192.0.2.1"
