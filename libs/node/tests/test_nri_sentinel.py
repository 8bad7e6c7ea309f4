import json

import pytest

from bayplan.node.nri.sentinel import sentinel_process
from testkit.fake_runtime import FakeCgroups, FakeRuntime, RefusedError
from testkit.waiting import eventually


async def test_only_a_container_that_still_has_the_mount_is_refused(short_tmp):
    runtime = FakeRuntime(short_tmp / "nri.sock", FakeCgroups(short_tmp, cpus="0", mems="0"))
    devices = [
        {"name": name, "containerEdits": {"mounts": [{"hostPath": path, "containerPath": "/g"}]}}
        for name, path in {"missed": "/nowhere", "handled": "/dev/null"}.items()
    ]
    runtime.cdi_root.mkdir()
    (runtime.cdi_root / "a.json").write_text(json.dumps({"kind": "a/b", "devices": devices}))
    manifest = {"metadata": {"name": "p", "uid": "1"}, "spec": {"containers": [{"name": "main"}]}}
    await runtime.listen()
    async with sentinel_process(runtime.socket, behind="slow", source="/nowhere") as output:
        assert await output.readline()
        await eventually(lambda: runtime.connected)
        pod = await runtime.add_pod(manifest)
        pod.cdi_names["main"] = ["a/b=missed"]
        with pytest.raises(RefusedError, match="slow did not answer"):
            await pod.create("main")
        pod.cdi_names["main"] = ["a/b=handled"]
        await pod.run("main")
    assert output.at_eof()
    runtime.close()
