"""Stands in for metrics-server, behind the real API server. It runs inside a sandbox.

The pods that are asked about share the millicores that a file holds.
"""

import json
import ssl
import sys
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import check_output

GROUP, VERSION, PORT = "metrics.k8s.io", "v1beta1", 19443
ROOT = f"/apis/{GROUP}/{VERSION}"


def serve_metrics(node):
    """Gives the file to write the load to."""
    load = node.home / "millicores"
    load.write_text("0")
    (node.home / "fake_metrics.py").write_text(Path(__file__).read_text())
    node.spawn("metrics", ["python", node.home / "fake_metrics.py", node.pki, load])
    service = {"name": "metrics", "namespace": "kube-system"}
    spec = {"group": GROUP, "version": VERSION, "service": service | {"port": PORT}}
    spec |= {"insecureSkipTLSVerify": True, "groupPriorityMinimum": 100, "versionPriority": 100}
    loopback = {"type": "ExternalName", "externalName": "localhost"}
    node.apply({"apiVersion": "v1", "kind": "Service", "metadata": service, "spec": loopback})
    name = f"{VERSION}.{GROUP}"
    api = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
    node.apply(api | {"metadata": {"name": name}, "spec": spec})
    node.kubectl("wait", f"apiservice/{name}", "--for=condition=Available", "--timeout=90s")
    return load


def _pod_metrics(path, millicores):
    pods = json.loads(check_output(["kubectl", "get", "--raw", path.replace(ROOT, "/api/v1")]))
    usage = {"cpu": f"{millicores // max(len(pods['items']), 1)}m"}
    sample = {"timestamp": datetime.now(UTC).strftime("%FT%TZ"), "window": "1s"}
    sample["containers"] = [{"name": "main", "usage": usage}]
    items = [sample | {"metadata": {"name": p["metadata"]["name"]}} for p in pods["items"]]
    return {"kind": "PodMetricsList", "apiVersion": f"{GROUP}/{VERSION}", "items": items}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith(f"{ROOT}/namespaces/"):
            body = _pod_metrics(self.path, int(Path(sys.argv[2]).read_text()))
        elif self.path.partition("?")[0] == ROOT:
            pods = {"name": "pods", "namespaced": True, "kind": "PodMetrics", "verbs": ["list"]}
            body = {"kind": "APIResourceList", "groupVersion": f"{GROUP}/{VERSION}"}
            body |= {"apiVersion": "v1", "resources": [pods]}
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{sys.argv[1]}/apiserver.crt", f"{sys.argv[1]}/apiserver.key")
    server = ThreadingHTTPServer(("127.0.0.1", PORT), _Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
