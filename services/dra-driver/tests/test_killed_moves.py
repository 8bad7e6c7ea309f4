"""A driver that dies at any line of a move, on real veths in namespaces that the test makes."""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from bayplan.dra.claims import Ref
from bayplan.dra_driver.steps.network import attachments as module
from bayplan.dra_driver.steps.network.attachments import Attachment, Attachments
from bayplan.dra_driver.steps.network.links import configure
from bayplan.hardware.device import Device
from testkit.sandbox import require_sandbox
from testkit.veths import Veths

TAG, FIRST, SECOND = "bp-test", "/run/netns/first", "/run/netns/second"
FOLDER = Path("/run/attachments")
CHANGING = {"add", "attach", "remove", "_pin", "_move_in", "_give_back", "_restore"}


@pytest.mark.slow
@pytest.mark.parametrize("action", ["arrive", "change-sandbox", "leave"])
def test_a_successor_finishes_or_undoes_a_move_from_any_point(action):
    require_sandbox()
    command = ["unshare", "--net", "--mount", sys.executable, __file__, action]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    assert int(done.stdout.split()[-1]) > 30


def run(command, stdin=None):
    return subprocess.run(command, input=stdin, check=True, capture_output=True, text=True).stdout


def dies(work, *, at):
    """Runs it in a child that exits before its line number `at`. False if there are fewer."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return bool(status)
    lines = itertools.count()

    def trace(frame, event, _):
        code = frame.f_code
        if code is not configure.__code__ and not (
            code.co_filename == module.__file__ and code.co_name in CHANGING
        ):
            return None
        if event == "line" and next(lines) == at:
            os._exit(9)
        return trace

    sys.settrace(trace)
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def try_every_point(action):
    """Gives the number of lines at which a child died."""
    run(["sh", "-ec", "mount -t tmpfs run /run; mount -t sysfs sysfs /sys"])
    veths, attachments = Veths(SimpleNamespace(run=run)), Attachments(FOLDER, Path("/"))
    veths.make(0)
    veths.ip("route add 203.0.113.0/24 via 198.18.0.1 dev lent0")
    before, (host, _) = veths.state("lent0"), attachments.read_host("lent0")
    names = {"tag": TAG, "claim": Ref("", "", ""), "resource": "", "device": Device(id="")}
    attachment = Attachment(**names, host=host, pod=replace(host, name="net1", mtu=1300))

    def arrive(sandbox=FIRST):
        if not attachments.get(TAG):
            attachments.add(attachment)
        attachments.attach(TAG, sandbox)

    def check_arrival(sandbox):
        inside = ["nsenter", f"--net={sandbox}"]
        in_pod = Veths(SimpleNamespace(run=lambda command, stdin: run(inside + command, stdin)))
        state = in_pod.state("net1")
        assert (state["mtu"], state["up"], len(state["routes"])) == (1300, True, 1)
        assert [address for address, *_ in state["ips"]] == ["198.18.0.2"]
        in_pod.ip("link set net1 promisc on arp off multicast off")  # As a pod with NET_ADMIN may.

    sandbox = SECOND if action == "change-sandbox" else FIRST
    work = (lambda: attachments.remove(TAG)) if action == "leave" else lambda: arrive(sandbox)
    for line in range(1000):
        for carry_on in (False,) if action == "leave" else (False, True):
            veths.ip("netns add first", "netns add second")
            if action != "arrive":
                arrive()
                veths.ip("netns delete first")
            if not dies(work, at=line):
                return line
            print("it died at", line, flush=True)
            if carry_on:
                work()
                assert attachments.is_ready_in(TAG, sandbox)
            if attachments.is_ready_in(TAG, sandbox) and attachments.exists(sandbox):
                check_arrival(sandbox)
            veths.ip(*(f"netns delete {name}" for name in os.listdir("/run/netns")))
            attachments.remove(TAG)
            assert veths.state("lent0") == before
            assert not (FOLDER / TAG).exists()
    raise AssertionError("the work has no end")


if __name__ == "__main__":
    print(try_every_point(sys.argv[1]))
