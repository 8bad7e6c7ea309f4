"""The Jaeger and autoscaler components at work beside the full overlay."""

import json

import httpx2 as httpx
import pytest

from bayplan.sandbox.options import DEMO, JAEGER_UI_PORT
from testkit.deployment import DEMO_PODS, deploying, watching_churn
from testkit.fake_metrics import serve_metrics
from testkit.images import build_jaeger
from testkit.manifests import write_overlay
from testkit.waiting import wait_for

# Building Jaeger takes ten minutes of CPU, and the autoscaler acts every 15 seconds.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
HPA = "HorizontalPodAutoscaler"


@pytest.fixture(scope="module")
def deployment():
    with deploying(more_images=[build_jaeger()], logs="components") as deployment:
        deployment.inventory.write_text((DEMO / "inventory.yaml").read_text())
        # Only the ten minutes that it waits before scaling back are taken out.
        prompt = {"stabilizationWindowSeconds": 0}
        patch = [{"op": "replace", "path": "/spec/behavior/scaleDown", "value": prompt}]
        write_overlay(
            deployment.deploy,
            "mine",
            resources=["overlays/full"],
            components=["jaeger", "informer-hpa"],
            patches=[{"target": {"kind": HPA}, "patch": json.dumps(patch)}],
        )
        deployment.install("overlays/mine")
        yield deployment
        deployment.keep_logs()


def test_a_pods_uid_finds_its_trace_in_the_jaeger_pod(deployment):
    node = deployment.node
    deployment.run_the_demo()
    [jaeger] = deployment.pods("bayplan-jaeger")
    port = node.forward(JAEGER_UI_PORT, jaeger["status"]["podIP"])

    def traced(name, service):
        trace_id = node.read_pod(name)["metadata"]["uid"].replace("-", "")
        reply = httpx.get(f"http://127.0.0.1:{port}/api/traces/{trace_id}", trust_env=False)
        assert reply.is_success, reply.text
        [trace] = reply.json()["data"]
        services = {each["serviceName"] for each in trace["processes"].values()}
        assert services >= {f"bayplan-{each}" for each in (service, "podresources", "informer")}
        return True

    for name, service in zip(DEMO_PODS, ["device-plugin", "dra-driver", "orm"], strict=True):
        wait_for(lambda name=name, service=service: traced(name, service), within=60)
    assert jaeger["status"]["containerStatuses"][0]["restartCount"] == 0
    node.delete_pods(*DEMO_PODS)


async def test_the_autoscaler_scales_out_and_back_while_a_watcher_misses_nothing(deployment):
    def scaled_to(replicas):
        def wait():
            def asked():
                [hpa] = json.loads(deployment.kubectl("get", HPA, "-o", "json"))["items"]
                assert hpa["status"].get("desiredReplicas") == replicas, hpa["status"]
                return len(deployment.pods("bayplan-informer")) == replicas

            wait_for(asked, within=150)
            deployment.wait_rolled_out("Deployment", "bayplan-informer")

        return wait

    load = serve_metrics(deployment.node)
    scaled_to(2)()
    first = {f"{each['status']['podIP']}:7443" for each in deployment.pods("bayplan-informer")}
    async with watching_churn(deployment) as see_churn_until:
        load.write_text("1900")
        await see_churn_until(scaled_to(4))
        load.write_text("100")
        assert await see_churn_until(scaled_to(2)) <= first
