"""Logs: JSON lines for collectors, readable text on a terminal."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from bayplan.common.tracing import pod_trace_id


def _add_trace_id(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    """One search for the trace id finds every line about a pod, also those outside its spans."""
    if uid := event.get("pod_uid"):
        event["trace_id"] = pod_trace_id(uid)
    return event


def configure_logging(service: str, level: str = "info") -> None:
    """Send this process's logs, its libraries' included, to standard error."""

    def add_service(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
        event.setdefault("service", service)
        return event

    describe: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        _add_trace_id,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    render: list[Processor] = (
        [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if sys.stderr.isatty()
        else [
            add_service,
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(default=str),
        ]
    )
    structlog.configure(
        processors=[*describe, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=describe,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    least = logging.ERROR if level == "error" else logging.WARNING
    logging.basicConfig(handlers=[libraries], level=least, force=True)
