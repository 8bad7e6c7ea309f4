import socket
from dataclasses import dataclass
from pathlib import Path

import pytest

from bayplan.common.errors import ConfigError
from bayplan.common.flags import Duration, Interval, flag, parse_flags
from bayplan.common.settings import NodeServiceSettings


@dataclass(frozen=True, kw_only=True)
class Settings(NodeServiceSettings):
    every: Interval = flag(5.0, "How often.")
    delay: Duration = flag(0.0, "How long.")
    verbose: bool = flag(False, "Say 100% of it.")
    device: tuple[str, ...] = flag((), "Repeats.")
    port: int = flag(1, "A number.")


def parse(*arguments, **environment):
    return parse_flags(Settings, arguments, environment=environment)


def test_a_flag_beats_its_variable_which_beats_the_default():
    assert parse().kubelet_dir == Path("/var/lib/kubelet")
    assert parse(BAYPLAN_KUBELET_DIR="/a").kubelet_dir == Path("/a")
    assert parse("--kubelet-dir", "/b", BAYPLAN_KUBELET_DIR="/a").kubelet_dir == Path("/b")


def test_values_are_typed():
    settings = parse(
        "--every=1m30s", "--delay=-250ms", "--verbose", "--http-address=[::1]:80", "--port=7"
    )
    assert (settings.every, settings.delay, settings.verbose) == (90, -0.25, True)
    assert (settings.http_address, settings.port) == (("::1", 80), 7)
    assert parse("--verbose=false", BAYPLAN_VERBOSE="true").verbose is False
    assert parse("--device=a", "--device=b").device == parse(BAYPLAN_DEVICE="a\nb").device


def test_an_empty_flag_turns_off_what_a_variable_set():
    assert parse("--kubeconfig=", BAYPLAN_KUBECONFIG="/config").kubeconfig is None


def test_the_node_name_falls_back(monkeypatch):
    monkeypatch.setenv("NODE_NAME", "worker")
    assert parse().node_name == "worker"
    monkeypatch.delenv("NODE_NAME")
    assert parse().node_name == socket.gethostname().lower()


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--every=0", "--every: '0' must be longer"),
        ("--delay=soon", "not a duration"),
        ("--port=x", "not a whole number"),
        ("--http-address=9400", "not an address"),
        ("--log-level=loud", "not one of"),
        ("--kubelet=/x", "unrecognized"),
    ],
)
def test_bad_values_name_the_flag_and_the_cause(argument, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(argument)


def test_help_names_each_variable(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    assert "$BAYPLAN_EVERY" in capsys.readouterr().out
