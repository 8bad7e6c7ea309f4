import subprocess
import sys

PROGRAM = """
import sys
from bayplan.common.launch import _OPTIONAL_FOR, _SparingFinder

sys.meta_path.insert(0, _SparingFinder())
import httpcore2, lightkube, redis.asyncio, structlog

print(sorted(_OPTIONAL_FOR.keys() & sys.modules.keys()))
print(type(sys.modules["lightkube.models.core_v1"]).__name__)
import opentelemetry.sdk.metrics
from lightkube.models.core_v1 import Pod

print(Pod().kind)
"""


def test_what_libraries_are_spared_is_still_there_for_other_code():
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert said.split() == ["[]", "_LazyModule", "Pod"]
