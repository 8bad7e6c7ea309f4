"""Stands in for the controllers that the chart's hooks wait on, beside a bare API server."""

import subprocess
import sys
import threading
from contextlib import contextmanager

from bayplan.sandbox.pki import write_kubeconfig

MOMENT = "2026-01-01T00:00:00Z"


class Controllers:
    """Runs each hook's real command under its own account, and rolls DaemonSets out at once."""

    def __init__(self, server, namespace):
        self._server, self._namespace = server, namespace
        self.cleaned = []
        """The DaemonSets whose pods have run --cleanup."""
        self.logs = []
        self.node_is_down = False
        self._running = {}

    def step(self):
        for each in self._list("apps", "daemonsets"):
            if each["status"].get("observedGeneration") != each["metadata"]["generation"]:
                self._roll_out(each)
        for job in self._list("batch", "jobs"):
            if "helm.sh/hook" in job["metadata"].get("annotations", {}) and not job["status"]:
                self._run(job)

    def stop(self):
        for process in self._running.values():
            process.kill()
            process.communicate()

    def _roll_out(self, daemon_set):
        [container] = daemon_set["spec"]["template"]["spec"]["containers"]
        if "--cleanup" in "".join(container.get("command", ())):
            if self.node_is_down:
                return
            self.cleaned.append(daemon_set["metadata"]["name"].removeprefix("bayplan-"))
        counts = ("desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable")
        seen = {"observedGeneration": daemon_set["metadata"]["generation"]}
        self._set_status("apps", "daemonsets", daemon_set, dict.fromkeys(counts, 1) | seen)

    def _run(self, job):
        uid = job["metadata"]["uid"]
        if uid not in self._running:
            self._running[uid] = self._start(job["spec"]["template"]["spec"])
        if (code := self._running[uid].poll()) is None:
            return
        self.logs.append(self._running.pop(uid).communicate()[0])
        ends = ("FailureTarget", "Failed") if code else ("SuccessCriteriaMet", "Complete")
        status = {"failed": 1} if code else {"succeeded": 1, "completionTime": MOMENT}
        status["conditions"] = [{"type": each, "status": "True"} for each in ends]
        self._set_status("batch", "jobs", job, status | {"startTime": MOMENT})

    def _start(self, pod):
        server, account = self._server, pod["serviceAccountName"]
        token = server.kubectl(f"--namespace={self._namespace}", "create", "token", account).strip()
        kubeconfig = write_kubeconfig(
            server.pki / account, server=server.server, pki=server.pki, user={"token": token}
        )
        [container] = pod["containers"]
        command = [sys.executable, *container["command"][1:], *container["args"]]
        command += [f"--kubeconfig={kubeconfig}", f"--namespace={self._namespace}"]
        return subprocess.Popen(
            command, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True
        )

    def _list(self, group, plural):
        return self._server.read(self._path(group, plural))["items"]

    def _path(self, group, plural):
        return f"/apis/{group}/v1/namespaces/{self._namespace}/{plural}"

    def _set_status(self, group, plural, found, status):
        path = f"{self._path(group, plural)}/{found['metadata']['name']}/status"
        reply = self._server.call("PUT", path, found | {"status": found["status"] | status})
        assert reply.status_code in (200, 404, 409), reply.text


@contextmanager
def running_controllers(server, namespace):
    controllers, ended = Controllers(server, namespace), threading.Event()

    def run():
        while not ended.wait(0.1):
            controllers.step()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield controllers
    finally:
        ended.set()
        thread.join()
        controllers.stop()
