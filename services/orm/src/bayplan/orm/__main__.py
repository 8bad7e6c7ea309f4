"""bayplan-orm."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bayplan.common.kube.client import optional_client
from bayplan.common.readiness import Readiness
from bayplan.common.service import run_service
from bayplan.orm.enforce.cleanup import clean_up
from bayplan.orm.service import running_manager
from bayplan.orm.settings import Settings


@asynccontextmanager
async def _service(settings: Settings, readiness: Readiness) -> AsyncIterator[object]:
    if settings.cleanup:
        await clean_up(settings)
        if settings.claims_marker.exists():
            from bayplan.orm.claims.driver import withdraw

            async with optional_client(settings, "orm") as client:
                await withdraw(client, settings)
        sys.exit(0)
    async with running_manager(settings, readiness) as manager:
        yield manager


def main() -> None:
    run_service("orm", Settings, _service)


if __name__ == "__main__":
    main()
