import pytest

from testkit.manifests import copy_of_deploy


@pytest.fixture
def deploy(tmp_path):
    return copy_of_deploy(tmp_path)
