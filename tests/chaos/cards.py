"""Made-up GPUs, offered whole and in shares. No card's holders may have more than all of it."""

import os
import stat
from collections import defaultdict

MAJOR = 242  # Set aside for local use.
MINORS = range(2)
GIB = 8
RESOURCE = f"""\
  - name: example.com/card
    expose: dra
    paths: [/dev/chaos/card*]
    memory: {GIB}Gi
    shares: [2Gi, 4Gi]
"""
GIB_OF = {"quarter": 2, "half": 4, "whole": GIB}
"""By kind of pod."""
NAME_OF = {
    kind: "example.com/card" + (f"-{size}gi" if size < GIB else "") for kind, size in GIB_OF.items()
}


def make(node):
    for minor in MINORS:
        path = node.node.folder / f"dev/chaos/card{minor}"
        os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(MAJOR, minor))


def violations(containers):
    holders = defaultdict(list)
    for each in containers:
        if len(each.cards) != (each.kind in GIB_OF):
            yield f"{each.pod} has the cards {set(each.cards)}"
        for card in each.cards:
            holders[each.node, card].append(each)
    for (node, card), sharing in holders.items():
        if sum(GIB_OF.get(each.kind, 0) for each in sharing) > GIB:
            yield f"{sorted(each.pod for each in sharing)} all have card {card} of {node}"
