import pytest

from testkit.devices import Sysroot


@pytest.fixture
def sysroot(tmp_path):
    return Sysroot(tmp_path / "host")
