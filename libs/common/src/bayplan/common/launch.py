"""Where the service commands start. `python -m bayplan.common.launch orm` is `bayplan-orm`.

structlog and httpcore load their optional extras whenever those are installed. No service uses
them, and they would cost each process 5 MiB. Only a process that is ours may be denied them, so
this cannot be done where a service is imported as a library.
"""

import sys
from functools import partial
from importlib import import_module

_UNUSED_EXTRAS = {"structlog": "rich", "httpcore2": "h2"}


def launch(service: str) -> None:
    for library, extra in _UNUSED_EXTRAS.items():
        if extra not in sys.modules:
            sys.modules[extra] = None  # type: ignore[assignment]
            import_module(library)
            del sys.modules[extra]  # A user's own source may want it.
    import_module(f"bayplan.{service.replace('-', '_')}.__main__").main()


device_plugin = partial(launch, "device-plugin")
dra_driver = partial(launch, "dra-driver")
informer = partial(launch, "informer")
orm = partial(launch, "orm")
podresources = partial(launch, "podresources")

if __name__ == "__main__":
    launch(sys.argv.pop(1))
