"""Keeps the state on disk."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import structlog

from bayplan.common.aio.latest import Latest
from bayplan.common.checkpoint import Checkpoint, DamagedCheckpointError
from bayplan.orm.metrics import CHECKPOINT_ERRORS
from bayplan.orm.state.node_state import NodeState
from bayplan.orm.state.records import StoredState

RETRY_SECONDS = 2.0
log = structlog.get_logger()


class Store:
    """Loads and saves the checkpoint.

    While the state folder is full or read-only, a spare copy is kept in the run folder.
    That one is lost at a reboot, but so is every container.
    """

    def __init__(self, state_dir: Path, run_dir: Path) -> None:
        self._main, self._spare = (
            Checkpoint(folder / "orm/placements.json", StoredState, kind="orm-placements")
            for folder in (state_dir, run_dir)
        )
        self._narrowed = run_dir / "orm/narrowed"
        """Outlives a deleted checkpoint, to say that there are cpusets to widen."""
        self.trouble = Latest("")
        self._tried = Latest(-1)

    def load(self) -> StoredState | None:
        """None on a node where the ORM has never run. Blocks; raises NewerCheckpointError."""
        for file in (self._spare, self._main):
            try:
                if state := file.load():
                    return state
            except (DamagedCheckpointError, OSError) as error:
                CHECKPOINT_ERRORS.inc()
                log.error("state will be rebuilt from the runtime and cgroups", error=str(error))
                return StoredState(narrowed=True)
        # The process that set a file aside may have died before it could write a new one.
        damaged = self._main.path.parent.glob(f"{self._main.path.name}.damaged-*")
        return (
            StoredState(narrowed=True) if any(damaged) or os.path.exists(self._narrowed) else None
        )

    def remove(self) -> None:
        """Damaged files too, since they would make the next install expect containers to mend."""
        for file in (self._spare, self._main):
            for path in file.path.parent.glob(f"{file.path.name}*"):
                path.unlink()
        self._narrowed.unlink(missing_ok=True)
        with suppress(OSError):
            self._main.path.parent.rmdir()

    async def run(self, state: NodeState) -> None:
        saved = None
        while True:
            version, stored = state.changes.version, state.stored()
            if stored != saved or self.trouble.value:
                self.trouble.set(await asyncio.to_thread(self._save, stored))
                saved = stored
            self._tried.set(version)
            await state.changes.changed(
                version, within=RETRY_SECONDS if self.trouble.value else None
            )

    async def flushed(self, state: NodeState) -> None:
        """Wait until `run` has written the state as it is now, or has failed to."""
        version = state.changes.version
        await self._tried.until(lambda tried: tried >= version)

    def _save(self, state: StoredState) -> str:
        with suppress(OSError):
            if not state.narrowed:
                self._narrowed.unlink(missing_ok=True)
            elif not self._narrowed.exists():
                self._narrowed.touch()
        try:
            self._main.save(state)
            self._spare.path.unlink(missing_ok=True)
        except OSError as error:
            CHECKPOINT_ERRORS.inc()
            with suppress(OSError):
                self._spare.save(state)
            trouble = f"{self._main.path} cannot be written: {error.strerror or error}"
            if trouble != self.trouble.value:
                log.error("the checkpoint was not saved", error=trouble)
            return trouble
        return ""
