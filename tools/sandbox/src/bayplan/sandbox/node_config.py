"""Configuration files for containerd, CNI and kubelet."""

import json
import shlex
from collections.abc import Iterable
from pathlib import Path

from bayplan.sandbox.network import Addresses
from bayplan.sandbox.options import (
    BRIDGE,
    IMAGE,
    NODE_ADDRESS,
    NODE_NAME,
    PATIENCE,
    RUNTIME_SOCKETS,
    Options,
)


def containerd_config(options: Options, home: Path, node_dir: Path, snapshotter: str) -> str:
    """Format 2, which containerd 2 converts as it starts."""
    return f"""\
version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
enable_cdi = true
# What a node inside another machine's cgroups may not be allowed to do.
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{snapshotter}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = {json.dumps(options.cgroup_driver == "systemd")}

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {json.dumps(f"{home}/cni/bin")}
conf_dir = {json.dumps(f"{node_dir}/cni")}

[plugins."io.containerd.nri.v1.nri"]
disable = false
plugin_path = "/var/lib/nri/plugins"
plugin_config_path = "/var/lib/nri/conf.d"
plugin_registration_timeout = "{5 * PATIENCE}s"
plugin_request_timeout = "{2 * PATIENCE}s"

[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd/opt"
"""


def cni_config(node: str) -> dict[str, object]:
    own = Addresses.of(node)
    addresses = {
        "type": "host-local",
        "ranges": [[{"subnet": own.pods, "gateway": own.pod_gateway}]],
        "routes": [{"dst": "0.0.0.0/0"}],
    }
    bridge = {"type": "bridge", "bridge": BRIDGE, "isGateway": True, "hairpinMode": True}
    return {"cniVersion": "0.4.0", "name": "sandbox", "plugins": [bridge | {"ipam": addresses}]}


def kubelet_identity(node: str) -> str:
    """What its certificate, key and kubeconfig are called: kubelet, kubelet-2 and so on."""
    return node.replace(NODE_NAME, "kubelet")


def kubelet_config(options: Options, pki: Path, node: str) -> dict[str, object]:
    dns = {"clusterDNS": [NODE_ADDRESS], "clusterDomain": "cluster.local"}
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{RUNTIME_SOCKETS[options.runtime]}",
        "authentication": {"x509": {"clientCAFile": f"{pki}/ca.crt"}},
        "tlsCertFile": f"{pki}/{kubelet_identity(node)}.crt",
        "tlsPrivateKeyFile": f"{pki}/{kubelet_identity(node)}.key",
        "featureGates": options.gates,
        "cgroupDriver": options.cgroup_driver,
        **({"failCgroupV1": False} if options.minor >= 35 else {}),
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "maxPods": 250,
        "kubeAPIQPS": 200,
        "kubeAPIBurst": 400,
        "nodeStatusUpdateFrequency": "2s",
        "staticPodPath": "/var/lib/kubelet/static-pods",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # The disk is the host's, and no image could be pulled again.
        "evictionHard": {"memory.available": "50Mi", "nodefs.available": "50Mi"},
        "imageGCHighThresholdPercent": 100,
        **(dns if options.cluster_network else {}),
        **options.kubelet_config,
    }


def write_runtime_wrapper(script: Path, runtime: Path, edits: Iterable[str]) -> None:
    """A stand-in for runc or crun, which first runs these commands of sed's on the JSON for it."""
    sed, real = f"sed -zE -e {shlex.quote('; '.join(edits))}", shlex.quote(str(runtime))
    script.write_text(f"""#!/bin/sh
for word; do
  case "$before $word" in
    "--bundle "*) {sed} -i "$word/config.json" ;;
    "--process "*) {sed} -i "$word" ;;
    "--resources -" | *" --resources=-") {sed} | {real} "$@"; exit ;;
  esac
  before=$word
done
exec {real} "$@"
""")
    script.chmod(0o755)
