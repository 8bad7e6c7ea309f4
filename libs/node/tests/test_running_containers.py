"""When a pod's status is taken as proof that it has no other running container."""

import time
from types import SimpleNamespace

from bayplan.common.aio.latest import Latest
from bayplan.node import holder_watch
from bayplan.node.holder_watch import Holder, HolderWatch
from bayplan.node.ledger.records import DeviceKey

KEY = DeviceKey("example.com/stick", "by-id/A")


def test_after_an_outage_a_status_proves_nothing_until_kubelet_has_caught_up(tmp_path, monkeypatch):
    status = SimpleNamespace(init_container_statuses=(), container_statuses=())
    known = {"uid": SimpleNamespace(is_mirror=False, status=status)}
    pods, ledger = SimpleNamespace(connected=Latest(True), get=known.get), SimpleNamespace()
    watch = HolderWatch(
        pods, ledger, None, None, None, service="test", state_dir=tmp_path, failed_reason=""
    )
    watch.update([Holder(key=KEY, pod_uid="uid")], {})
    assert ledger.running(KEY).complete_until

    for connected in (False, True):
        pods.connected.set(connected)
        assert not ledger.running(KEY).complete_until

    later = time.monotonic() + holder_watch.CATCH_UP_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert ledger.running(KEY).complete_until
