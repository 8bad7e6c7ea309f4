"""A container runtime for tests: NRI on a real socket, and cgroups as plain files.

It behaves as containerd does where that matters: one call at a time, a late reply drops the
plugin, a cgroup appears between CreateContainer and StartContainer, and a resize puts the stored
cpuset back. Its framing shares no code with the ORM's.
"""

import asyncio
import json
import os
import secrets
import shutil
import struct
from contextlib import suppress

import msgspec

from bayplan.common.cpulist import format_cpulist, parse_cpulist
from bayplan.common.files import write_atomically
from bayplan.common.kube.objects import Pod
from bayplan.common.kubelet.layout import pod_cgroup_dir
from bayplan.common.quantity import millis, units
from bayplan.wire import nri_pb2 as nri
from bayplan.wire import ttrpc_pb2 as ttrpc


class RefusedError(Exception):
    """The plugin answered with an error."""


def _put(file, value):
    """At once, as the kernel does it: the ORM may be reading or writing the same file."""
    write_atomically(file, f"{value}\n".encode(), durable=False)


class StartError(Exception):
    """The container was created, and its process could not start."""


class FakeCgroups:
    """`driver` is cgroupfs, systemd, or mismatched (kubelet on systemd, the runtime not)."""

    def __init__(self, root, *, cpus, mems, version=2, driver="systemd"):
        self.root, self.version, self.driver = root, version, driver
        self.all = {"cpus": cpus, "mems": mems}
        self.make("")
        if version == 2:
            (root / "cgroup.controllers").write_text("cpuset cpu memory\n")

    def folder(self, controller, path):
        return self.root / (controller if self.version == 1 else "") / path

    def pod_path(self, pod):
        return pod_cgroup_dir(pod.node_uid, pod.qos_class, systemd=self.driver != "cgroupfs")

    def container_path(self, pod, id_):
        parent = self.pod_path(pod)
        return {
            "cgroupfs": f"{parent}/{id_}",
            "systemd": f"{parent}/cri-containerd-{id_}.scope",
            "mismatched": f"system.slice/{parent.rpartition('/')[2]}:cri-containerd:{id_}",
        }[self.driver]

    def make(self, path, **limits):
        if not path or self.folder("cpuset", path).exists():
            self._fill(path, **limits)
            return
        # A new one appears with all its files, as the kernel's do.
        unseen, parent = f"new-{secrets.token_hex(4)}", os.path.dirname(path)
        if not self.folder("cpuset", parent).exists():
            self.make(parent)
        if self.version == 1:
            inherited = self.get(parent, "cpus")
            if not parse_cpulist(limits.get("cpus", "")) <= inherited:
                raise StartError("a cpuset must lie inside its parent's")
            limits["cpus"] = limits.get("cpus") or format_cpulist(inherited)
        self._fill(unseen, **limits)
        for controller in ("cpu", "cpuset") if self.version == 1 else ("cpuset",):
            self.folder(controller, path).parent.mkdir(parents=True, exist_ok=True)
            self.folder(controller, unseen).rename(self.folder(controller, path))

    def _fill(self, path, *, cpus="", mems="", quota=0):
        for controller in ("cpuset", "cpu"):
            self.folder(controller, path).mkdir(parents=True, exist_ok=True)
        for kind, value in {"cpus": cpus, "mems": mems}.items():
            inherited = self.all[kind] if self.version == 1 else ""
            self.set(path, kind, value or inherited)
            if not path and self.version == 2:
                self.set(path, f"{kind}.effective", self.all[kind])
        if self.version == 1:
            _put(self.folder("cpuset", path) / "cgroup.clone_children", 0)
        self.set_quota(path, quota)

    def remove(self, path):
        for controller in ("cpuset", "cpu"):
            # At once, as the kernel does it.
            with suppress(FileNotFoundError):
                gone = self.root.with_name(f"gone-{secrets.token_hex(4)}")
                shutil.rmtree(self.folder(controller, path).rename(gone))

    def set(self, path, kind, text):
        _put(self.folder("cpuset", path) / f"cpuset.{kind}", text)

    def get(self, path, kind):
        """What is in effect."""
        text = (self.folder("cpuset", path) / f"cpuset.{kind}").read_text()
        assert text, "it is being written"
        own = set(parse_cpulist(text.strip() or self.all[kind]))
        if self.version == 1 or not path:
            return own
        above = self.get(os.path.dirname(path), kind)
        return own & above or above

    def set_quota(self, path, quota):
        folder = self.folder("cpu", path)
        if self.version == 2:
            _put(folder / "cpu.max", f"{quota if quota > 0 else 'max'} 100000")
        else:
            _put(folder / "cpu.cfs_period_us", 100_000)
            _put(folder / "cpu.cfs_quota_us", quota if quota > 0 else -1)

    def quota(self, path):
        """None where there is no limit."""
        name = "cpu.max" if self.version == 2 else "cpu.cfs_quota_us"
        text = (self.folder("cpu", path) / name).read_text()
        assert text, "it is being written"
        return None if text.split()[0] in ("max", "-1") else int(text.split()[0])


class FakeContainer:
    def __init__(self, cgroups, pod, message):
        self.cgroups, self.message, self.id = cgroups, message, message.id
        self.path = cgroups.container_path(pod, message.id)

    @property
    def cpus(self):
        return self.cgroups.get(self.path, "cpus")

    @property
    def mems(self):
        return self.cgroups.get(self.path, "mems")

    @property
    def quota(self):
        return self.cgroups.quota(self.path)


class FakePod:
    """`containers` holds the newest instance of each, by name."""

    def __init__(self, runtime, manifest):
        self.runtime, self.cgroups = runtime, runtime.cgroups
        self.spec = msgspec.convert(manifest, Pod)
        self.uid, self.name = self.spec.node_uid, self.spec.metadata.name
        self.path = self.cgroups.pod_path(self.spec)
        self.containers, self.sandboxes = {}, []
        self.cdi_names = {}
        """By container, from Prepare."""
        limits = [millis(c.resources.limits.get("cpu", 0)) for c in self.spec.spec.containers]
        self.cgroups.make(self.path, quota=sum(limits) * 100 if all(limits) else 0)

    def __getitem__(self, name):
        return self.containers[name]

    @property
    def pause(self):
        return FakeContainer(self.cgroups, self.spec, self.sandboxes[-1])

    async def run_sandbox(self):
        meta = self.spec.metadata
        parent = self.path if self.cgroups.driver == "cgroupfs" else self.path.rpartition("/")[2]
        self.sandboxes.append(
            nri.PodSandbox(
                id=secrets.token_hex(32),
                name=meta.name,
                namespace=meta.namespace,
                uid=self.uid,
                labels=meta.labels,
                annotations=meta.annotations,
                linux=nri.LinuxPodSandbox(cgroup_parent=parent),
            )
        )
        self.cgroups.make(self.pause.path)
        await self.runtime.event(nri.RUN_POD_SANDBOX, self.sandboxes[-1])

    async def create(self, name, *, cpuset=""):
        """`cpuset` is one that kubelet or an earlier plugin chose."""
        spec = self.spec.spec
        found = next(c for c in (*spec.init_containers, *spec.containers) if c.name == name)
        message = nri.Container(
            id=secrets.token_hex(32), pod_sandbox_id=self.sandboxes[-1].id, name=name
        )
        limits = found.resources.limits
        message.linux.resources.CopyFrom(
            _resources(found.resources.requested.get("cpu", 0), limits.get("cpu", 0), limits)
        )
        message.linux.resources.cpu.cpus = cpuset
        mounts = self.runtime.cdi_mounts(self.cdi_names.get(name, ()))
        message.mounts.extend(mounts.values())
        request = nri.CreateContainerRequest(pod=self.sandboxes[-1], container=message)
        if reply := await self.runtime.call("CreateContainer", request):
            assert not reply.update, "an update of another container resets its devices"
            assert not (cpuset and reply.adjust.linux.resources.cpu.cpus), "plugins conflict"
            message.annotations.update(reply.adjust.annotations)
            message.linux.resources.MergeFrom(reply.adjust.linux.resources)
            mounts |= {each.destination: each for each in reply.adjust.mounts}
            message.ClearField("mounts")
            message.mounts.extend(mounts.values())
        message.state = nri.CONTAINER_CREATED
        self.containers[name] = FakeContainer(self.cgroups, self.spec, message)
        return self[name]

    async def start(self, name):
        container = self[name]
        for mount in (each for each in container.message.mounts if not os.path.exists(each.source)):
            container.message.state = nri.CONTAINER_STOPPED
            raise StartError(mount.source)
        cpu = container.message.linux.resources.cpu
        self.cgroups.make(container.path, cpus=cpu.cpus, mems=cpu.mems, quota=cpu.quota.value)
        container.message.linux.cgroups_path = f"/{container.path}"
        await self.runtime.event(nri.START_CONTAINER, self.sandboxes[-1], container.message)
        container.message.state = nri.CONTAINER_RUNNING
        return container

    async def run(self, name):
        await self.create(name)
        return await self.start(name)

    async def resize(self, name, *, cpu, memory):
        container, sandbox = self[name], self.sandboxes[-1]
        wanted = _resources(cpu, cpu, {"memory": memory})
        request = nri.UpdateContainerRequest(
            pod=sandbox, container=container.message, linux_resources=wanted
        )
        reply = await self.runtime.call("UpdateContainer", request)
        for update in reply.update if reply else ():
            assert update.container_id == container.id
            wanted.MergeFrom(update.linux.resources)
        stored = container.message.linux.resources
        stored.MergeFrom(wanted)
        for kind in ("cpus", "mems"):
            if text := getattr(stored.cpu, kind):
                self.cgroups.set(container.path, kind, text)
        self.cgroups.set_quota(container.path, stored.cpu.quota.value)
        await self.runtime.event(nri.POST_UPDATE_CONTAINER, sandbox, container.message)

    async def stop(self, name):
        container = self[name]
        self.cgroups.remove(container.path)
        container.message.state = nri.CONTAINER_STOPPED
        request = nri.StopContainerRequest(pod=self.sandboxes[-1], container=container.message)
        await self.runtime.call("StopContainer", request)

    async def stop_sandbox(self):
        for name, container in self.containers.items():
            if container.message.state != nri.CONTAINER_STOPPED:
                await self.stop(name)
        self.cgroups.remove(self.pause.path)
        await self.runtime.event(nri.STOP_POD_SANDBOX, self.sandboxes[-1])

    async def remove_sandbox(self):
        """The oldest."""
        await self.runtime.event(nri.REMOVE_POD_SANDBOX, self.sandboxes.pop(0))

    async def remove(self):
        await self.stop_sandbox()
        self.cgroups.remove(self.path)
        self.runtime.pods.remove(self)
        while self.sandboxes:
            await self.remove_sandbox()


def _resources(request, limit, limits):
    resources = nri.LinuxResources()
    resources.cpu.shares.value = min(max(millis(request) * 1024 // 1000, 2), 262_144)
    if millis(limit):
        resources.cpu.quota.value, resources.cpu.period.value = millis(limit) * 100, 100_000
    if "memory" in limits:
        resources.memory.limit.value = units(limits["memory"])
    return resources


class FakeRuntime:
    """With `modern`, each event has its own method and Synchronize comes in chunks."""

    def __init__(self, socket, cgroups, *, modern=False, timeout=20.0):
        self.socket, self.cgroups, self.modern, self.timeout = socket, cgroups, modern, timeout
        self.pods, self.registration, self.connected = [], None, False
        self.cdi_root = socket.with_name("cdi")
        self._server = self._link = None
        self._turn = asyncio.Lock()

    async def listen(self):
        self._server = await asyncio.start_unix_server(self._accept, self.socket)

    def close(self):
        self.hang_up()
        if self._server:
            self._server.close()
            self.socket.unlink(missing_ok=True)

    def hang_up(self):
        self.connected = False
        if self._link:
            self._link.writer.close()

    def send_raw(self, data):
        self._link.writer.write(data)

    def cdi_mounts(self, names):
        """By destination. A device that no spec has fails the container's creation."""
        specs = [json.loads(file.read_text()) for file in self.cdi_root.glob("*.json")]
        edits = {
            f"{s['kind']}={d['name']}": d["containerEdits"] for s in specs for d in s["devices"]
        }
        if missing := set(names) - edits.keys():
            raise RefusedError(f"unresolvable CDI devices {missing}")
        return {
            each["containerPath"]: nri.Mount(
                destination=each["containerPath"], source=each["hostPath"]
            )
            for name in names
            for each in edits[name]["mounts"]
        }

    async def add_pod(self, manifest):
        self.pods.append(pod := FakePod(self, manifest))
        await pod.run_sandbox()
        return pod

    async def call(self, method, request):
        """None if no plugin answered, in which case the operation goes on without it."""
        async with self._turn:
            if self.connected:
                try:
                    return await asyncio.wait_for(self._link.call(method, request), self.timeout)
                except (OSError, EOFError):
                    self.hang_up()
        return None

    async def event(self, event, pod, container=None):
        if not self.connected or not self._events >> (event - 1) & 1:
            return
        fields = {"pod": pod} | ({"container": container} if container else {})
        if self.modern:
            method = nri.Event.Name(event).title().replace("_", "")
            await self.call(method, getattr(nri, f"{method}Request")(**fields))
        else:
            await self.call("StateChange", nri.StateChangeEvent(event=event, **fields))

    async def _accept(self, reader, writer):
        link = _Link(reader, writer)
        with suppress(OSError, EOFError):
            stream, body = await link.receive(2)
            request = ttrpc.Request.FromString(body)
            self.registration = nri.RegisterPluginRequest.FromString(request.payload)
            async with self._turn:
                self.hang_up()
                # Configure overtakes the reply to RegisterPlugin.
                self._events = (await link.call("Configure", nri.ConfigureRequest())).events
                link.send(2, stream, 2, b"")
                for chunk in self._chunks():
                    reply = await link.call("Synchronize", chunk)
                    assert (reply.more, list(reply.update)) == (chunk.more, [])
                self._link, self.connected = link, True

    def _chunks(self):
        pods = [sandbox for pod in self.pods for sandbox in pod.sandboxes]
        containers = [each.message for pod in self.pods for each in pod.containers.values()]
        if not self.modern:
            return [nri.SynchronizeRequest(pods=pods, containers=containers)]
        return [
            nri.SynchronizeRequest(containers=containers, more=True),
            nri.SynchronizeRequest(pods=pods),
        ]


class _Link:
    def __init__(self, reader, writer):
        self.reader, self.writer, self._stream = reader, writer, -1
        self._buffers = {1: b"", 2: b""}

    def send(self, channel, stream, kind, body):
        data = struct.pack(">IIBB", len(body), stream, kind, 0) + body
        for part in filter(None, (data[:4096], data[4096:])):
            self.writer.write(struct.pack(">II", channel, len(part)) + part)

    async def receive(self, channel):
        while True:
            data = self._buffers[channel]
            if len(data) >= 10 and len(data) >= (end := 10 + int.from_bytes(data[:4])):
                self._buffers[channel] = data[end:]
                return int.from_bytes(data[4:8]), data[10:end]
            number, length = struct.unpack(">II", await self.reader.readexactly(8))
            assert self._buffers[number] or length <= 4096, "containerd would never read this"
            self._buffers[number] += await self.reader.readexactly(length)

    async def call(self, method, message):
        self._stream += 2
        request = ttrpc.Request(
            service="nri.pkg.api.v1alpha1.Plugin",
            method=method,
            payload=message.SerializeToString(),
        )
        self.send(1, self._stream, 1, request.SerializeToString())
        stream, body = await self.receive(1)
        assert stream == self._stream
        response = ttrpc.Response.FromString(body)
        if response.status.code:
            raise RefusedError(response.status.message, response.status.code)
        return getattr(nri, f"{method}Response", nri.Empty).FromString(response.payload)
