"""The calling side."""

from pathlib import Path

import grpc

MAX_MESSAGE_BYTES = 64 << 20


def unix_channel(path: Path, *, max_message_bytes: int = MAX_MESSAGE_BYTES) -> grpc.aio.Channel:
    """Connects on first use. Close it, or use it as an async context manager."""
    return grpc.aio.insecure_channel(
        f"unix:{path}",
        options=[
            # Go servers refuse the default authority, which is the socket's path.
            ("grpc.default_authority", "localhost"),
            ("grpc.max_receive_message_length", max_message_bytes),
            # A shared pool would hand a new channel the old one's connection, and its back-off.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.min_reconnect_backoff_ms", 1000),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.enable_retries", 0),
        ],
    )


def has_code(error: BaseException, *codes: grpc.StatusCode) -> bool:
    return isinstance(error, grpc.aio.AioRpcError) and error.code() in codes


def keepalive(seconds: int) -> list[tuple[str, int]]:
    """Options that ping a peer after so long a silence, and drop it if 5 s bring no answer."""
    return [
        ("grpc.keepalive_time_ms", seconds * 1000),
        ("grpc.keepalive_timeout_ms", 5000),
        ("grpc.http2.ping_timeout_ms", 5000),
        ("grpc.http2.max_pings_without_data", 0),
    ]
