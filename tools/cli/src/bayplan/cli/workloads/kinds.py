"""What is known of the kinds of objects: which start pods, and which only look as if they did."""

from bayplan.cli.workloads.objects import Object
from bayplan.common.documents import Value

BUILT_IN = (
    *("Pod", "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController"),
    *("Job", "CronJob"),
)
BUILT_IN_GROUPS = ("", "apps", "batch", "extensions")
_COPYING = {
    "kubeflow.org": ("PyTorchJob", "TFJob", "MPIJob", "XGBoostJob", "PaddleJob", "JAXJob"),
    "ray.io": ("RayCluster", "RayJob", "RayService"),
    "jobset.x-k8s.io": ("JobSet",),
    "leaderworkerset.x-k8s.io": ("LeaderWorkerSet",),
    "argoproj.io": ("Rollout",),
}
_OTHERS_WITH_TEMPLATES = {
    "batch.volcano.sh": ("Job",),
    "serving.knative.dev": ("Service", "Configuration"),
    "apps.openshift.io": ("DeploymentConfig",),
    "kubeflow.org": ("Notebook",),
}
_WITH_HIDDEN_PODS = (
    *("TrainJob", "VirtualMachine", "VirtualMachineInstance", "VirtualMachinePool"),
    *("VirtualMachineInstanceReplicaSet", "InferenceService", "LLMInferenceService"),
    *("SparkApplication", "ScheduledSparkApplication", "FlinkDeployment", "HelmRelease"),
    *("Workflow", "CronWorkflow", "TaskRun", "PipelineRun", "Prometheus", "Alertmanager"),
)
"""Their controllers work the pods out, so a template in them is not the whole truth."""
_BLUEPRINT_ENDINGS = (
    *("Template", "Runtime", "Class", "Policy", "Preset", "PodDefault", "Profile"),
    *("SidecarSet", "ServiceConfig", "Instancetype"),
)
_BLUEPRINTS = {
    "tekton.dev": ("Task", "Pipeline"),
    "kueue.x-k8s.io": ("Workload", "ClusterQueue"),
    "karpenter.sh": ("NodePool", "NodeClaim"),
}
_SIGNS_OF_PODS = frozenset(
    ("containers", "container", "image", "imageName", "replicas", "instances", "limits", "requests")
)


def is_kubernetes_own(found: Object) -> bool:
    own = (*BUILT_IN_GROUPS, "policy", "autoscaling")
    return found.group in own or found.group.endswith(".k8s.io")


def copies_its_templates(found: Object) -> bool:
    """Whether each pod is known to get its template's whole spec, claims included."""
    kinds = BUILT_IN if found.group in BUILT_IN_GROUPS else _COPYING.get(found.group, ())
    return found.kind in kinds


def is_known_workload(found: Object) -> bool:
    return copies_its_templates(found) or found.kind in _OTHERS_WITH_TEMPLATES.get(found.group, ())


def hides_its_pods(found: Object) -> bool:
    return found.kind in _WITH_HIDDEN_PODS


def is_blueprint(found: Object) -> bool:
    """Whether it only describes pods, for other objects to start or to be checked against."""
    return found.kind.endswith(_BLUEPRINT_ENDINGS) or found.kind in _BLUEPRINTS.get(found.group, ())


def has_signs_of_pods(value: Value | None) -> bool:
    content = value.content if value else ""
    if isinstance(content, dict):
        keys = content.keys()
        return not _SIGNS_OF_PODS.isdisjoint(keys) or any(map(has_signs_of_pods, content.values()))
    return isinstance(content, list) and any(map(has_signs_of_pods, content))
