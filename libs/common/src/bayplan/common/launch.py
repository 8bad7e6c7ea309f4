"""Where the service commands start. `python -m bayplan.common.launch orm` is `bayplan-orm`.

Libraries load parts that no service uses, which would cost each process 9 MiB. Only a process
that is ours may be spared them, so this cannot be done where a service is imported as a library.
"""

import re
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader
from types import ModuleType

_OPTIONAL_FOR = {"rich": "structlog", "h2": "httpcore2", "opentelemetry.sdk.metrics": "redis"}
"""Each is denied only to that library: a user's own source can still import it."""
_LOADED_ON_USE = re.compile(
    r"lightkube\.(models|resources)\..+|google\.protobuf\.internal\.python_message"
    r"|csv|difflib|gzip|html|truststore"
)
_OTHER_SIGNALS = (
    *("sdk.logs", "sdk.logs.export", "sdk.metrics.export"),
    *("proto.collector.logs.v1.logs_service_pb2", "proto.collector.logs.v1.logs_service_pb2_grpc"),
    "proto.collector.metrics.v1.metrics_service_pb2",
    "proto.collector.metrics.v1.metrics_service_pb2_grpc",
)
"""The parts of OpenTelemetry that its exporters' base class names only in its type variables."""


class _SparingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        library = sys.modules.get(_OPTIONAL_FOR.get(name, ""))
        # importlib's private mark of an import in progress. test_launch.py fails if it goes.
        if library and getattr(library.__spec__, "_initializing", False):
            raise ModuleNotFoundError(name=name)
        spec = PathFinder.find_spec(name, path) if _LOADED_ON_USE.fullmatch(name) else None
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec


class _TypeNames(ModuleType):
    """Stands in for a module, with an empty class for each name that is asked of it."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


def _load_exporter_for_traces_alone() -> None:
    names = {f"opentelemetry.{each}" for each in _OTHER_SIGNALS} - sys.modules.keys()
    sys.modules.update({name: _TypeNames(name) for name in names})
    try:
        import_module("opentelemetry.exporter.otlp.proto.grpc.exporter")
    finally:
        for name in names:
            del sys.modules[name]


def launch(service: str) -> None:
    sys.meta_path.insert(0, _SparingFinder())
    if import_module("bayplan.common.tracing").tracing_enabled():
        _load_exporter_for_traces_alone()
    import_module(f"bayplan.{service.replace('-', '_')}.__main__").main()


device_plugin = partial(launch, "device-plugin")
dra_driver = partial(launch, "dra-driver")
informer = partial(launch, "informer")
orm = partial(launch, "orm")
podresources = partial(launch, "podresources")

if __name__ == "__main__":
    launch(sys.argv.pop(1))
