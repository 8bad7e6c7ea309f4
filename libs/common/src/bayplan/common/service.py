"""The life of a service process: flags in, signals, and an exit status out."""

import asyncio
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import TypeVar

import prometheus_client
import structlog

from bayplan.common.errors import ConfigError
from bayplan.common.flags import parse_flags
from bayplan.common.inspection.pages import Page, standard_pages
from bayplan.common.inspection.server import Inspection
from bayplan.common.logs import configure_logging
from bayplan.common.probes import serve_probes
from bayplan.common.readiness import Readiness
from bayplan.common.settings import NodeServiceSettings, ServiceSettings
from bayplan.common.tracing import tracing_enabled
from bayplan.common.version import VERSION

S = TypeVar("S", bound=ServiceSettings)
Service = Callable[[S, Readiness], AbstractAsyncContextManager[object]]
"""Entering starts the service; leaving stops it gracefully."""

log = structlog.get_logger()


def run_service(
    name: str,
    settings_type: type[S],
    service: Service[S],
    *,
    pages: Mapping[str, Page] | None = None,
) -> None:
    """Run until SIGTERM or SIGINT. A ConfigError exits 2, with its message and no traceback.

    `pages` are what a node service tells the `bayplan` command, besides the standard ones.
    """
    program = f"bayplan-{name}"
    arguments = sys.argv[1:]
    try:
        if arguments[:1] == ["examine-host"]:
            from bayplan.common.inspection.host import main as examine_host

            examine_host(arguments[1:])
            return
        settings = parse_flags(settings_type, arguments, program=program, version=VERSION)
        configure_logging(name, settings.log_level)
        with suppress(asyncio.CancelledError):
            asyncio.run(_run(name, settings, service, {**standard_pages(name), **(pages or {})}))
    except (ConfigError, PermissionError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        sys.exit(2)
    log.info("stopped")


async def _run(name: str, settings: S, service: Service[S], pages: Mapping[str, Page]) -> None:
    _cancel_on_first_signal()
    if settings.ready_file:
        with suppress(OSError):
            settings.ready_file.unlink()
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    readiness = Readiness("start-up")
    async with AsyncExitStack() as stack:
        if tracing_enabled():
            from bayplan.common.trace_export import exporting_spans

            stack.enter_context(exporting_spans(name, settings.node_name))
        if settings.http_address:
            on_a_node = isinstance(settings, NodeServiceSettings)
            probes = serve_probes(
                settings.http_address,
                readiness,
                shared=bool(settings.ready_file),
                inspection=Inspection(settings, pages, stack) if on_a_node else None,
            )
            await stack.enter_async_context(probes)
        await stack.enter_async_context(service(settings, readiness))
        readiness.set("start-up", met=True)
        log.info("started", version=VERSION, node=settings.node_name)
        # The signal's cancellation ends here, so that the service leaves its block normally.
        try:
            if settings.ready_file:
                await _make_when_ready(settings.ready_file, readiness)
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if task := asyncio.current_task():
                task.uncancel()
        readiness.set("a restart; it is stopping", met=False)


async def _make_when_ready(file: Path, readiness: Readiness) -> None:
    await readiness.outstanding.until(lambda waiting_for: not waiting_for)
    try:
        file.touch()
    except OSError as error:
        raise ConfigError(f"--ready-file: {error}") from None


def _cancel_on_first_signal() -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    signals = (signal.SIGTERM, signal.SIGINT)

    def stop() -> None:
        for number in signals:
            loop.add_signal_handler(number, lambda: log.info("already stopping"))
        if task:
            task.cancel()

    for number in signals:
        loop.add_signal_handler(number, stop)
