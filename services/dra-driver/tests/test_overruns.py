"""Who is over a share, case by case."""

from hypothesis import given
from hypothesis import strategies as st

from bayplan.dra_driver.limits.overruns import overruns
from bayplan.hardware.device import Device
from bayplan.node.containers.cgroups import Container
from bayplan.node.ledger.records import DeviceKey
from bayplan.node.usage.gpus import ContainerUse, GpuHolding, Share, holdings_for


def share(name, size, *containers):
    return GpuHolding(
        key=DeviceKey("nvidia.com/gpu", "GPU-1"),
        device=Device(id="GPU-1"),
        pod_uid="",
        containers=frozenset(containers),
        share=Share(name, size) if size else None,
    )


def pod(shares, **used):
    """A name that starts with _ is not in the pod's status yet."""
    return [
        ContainerUse(
            container=Container(id_, "", ""),
            name=(name := "" if id_.startswith("_") else id_),
            holdings=holdings_for(name, shares),
            memory_bytes=size,
        )
        for id_, size in used.items()
    ]


def over(*pods):
    uses = [use for each in pods for use in each]
    return {each.use.container.id: (each.used_bytes, each.limit_bytes) for each in overruns(uses)}


def test_a_container_may_use_the_sum_of_its_shares_and_no_more():
    shares = [share("1", 10, "a"), share("2", 40, "a"), share("3", 10, "b")]
    assert over(pod(shares, a=50, b=10)) == {}
    assert over(pod(shares, a=51, b=10)) == {"a": (51, 50)}
    assert over(pod(shares, a=1, b=11)) == {"b": (11, 10)}


def test_a_whole_card_has_no_limit():
    assert over(pod([share("1", 0, "a")], a=999, sidecar=999)) == {}


def test_a_claim_serves_its_containers_and_pods_once_between_them():
    both = [share("1", 10, "a", "b")]
    assert over(pod(both, a=4, b=6)) == {}
    assert over(pod(both, a=5, b=6)) == {"b": (11, 10)}
    assert over(pod(both, a=7), pod(both, b=6), pod([share("2", 40, "c")], c=40)) == {"a": (13, 10)}


def test_a_container_that_no_status_names_gains_its_pod_nothing():
    shares = [share("1", 10, "a"), share("2", 40, "b")]
    assert over(pod(shares, a=10, _late=40)) == {}
    assert over(pod(shares, _late=51)) == {"_late": (51, 50)}
    assert over(pod(shares, b=40, _late=11)) == {"_late": (51, 50)}


def test_a_sibling_that_was_given_nothing_is_ended_before_the_holder():
    shares = [share("1", 10, "a")]
    assert over(pod(shares, a=8, sidecar=2)) == {}
    assert over(pod(shares, a=8, sidecar=3)) == {"sidecar": (11, 10)}


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 18), st.booleans()), max_size=6))
def test_nobody_is_ended_while_all_are_within_their_own_shares(containers):
    shares = [share(str(n), size, f"c{n}") for n, (size, _, _) in enumerate(containers)]
    ids = [f"{'' if named else '_'}c{n}" for n, (_, _, named) in enumerate(containers)]
    within = {id_: min(used, size) for id_, (size, used, _) in zip(ids, containers, strict=True)}
    assert over(pod(shares, **within)) == {}
    asked = {id_: used for id_, (_, used, _) in zip(ids, containers, strict=True)}
    ended = over(pod(shares, **asked))
    assert not [id_ for id_ in ended if id_[0] != "_" and asked[id_] == within[id_]]
    assert ended or sum(asked.values()) <= sum(size for size, _, _ in containers)
