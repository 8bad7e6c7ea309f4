"""What can go wrong with a sandbox, and running the commands that it goes wrong in."""

import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bayplan.common.errors import ConfigError


class SandboxError(ConfigError):
    """The message says what failed and, where it can, what to do."""


def run(command: Sequence[str | Path], *, stdin: str | None = None, **options: Any) -> str:
    """The command's output. A failure raises SandboxError with the end of what it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, input=stdin or "", capture_output=True, text=True, **options)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"cannot run {words[0]}: {error}") from None
    if done.returncode:
        said = (done.stdout[-1500:] + done.stderr[-3000:]).strip()
        raise SandboxError(f"{shlex.join(words)[-300:]} exited {done.returncode}:\n{said}")
    return str(done.stdout)
