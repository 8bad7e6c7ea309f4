"""Says what a slow command is doing."""

import time


class Progress:
    def __init__(self) -> None:
        self._began = time.monotonic()

    def __call__(self, message: str) -> None:
        print(f"[{time.monotonic() - self._began:3.0f}s] {message}", flush=True)
