"""bayplan-dra-driver."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bayplan.common.kube.client import ApiError
from bayplan.common.readiness import Readiness
from bayplan.common.reports.writer import withdraw_report
from bayplan.common.service import run_service
from bayplan.dra_driver.service import SERVICE, clean_up, node_server
from bayplan.dra_driver.settings import Settings
from bayplan.hardware.discover.page import discovery_pages


@asynccontextmanager
async def _service(settings: Settings, readiness: Readiness) -> AsyncIterator[None]:
    if settings.cleanup:
        try:
            problems = await clean_up(settings)
        except ApiError as error:
            raise SystemExit(f"bayplan-{SERVICE}: the slices were not removed: {error}") from None
        withdraw_report(settings.run_dir, SERVICE)
        raise SystemExit(f"bayplan-{SERVICE}: {'; '.join(problems)}" if problems else 0)
    async with node_server(settings, readiness):
        yield


def main() -> None:
    run_service(SERVICE, Settings, _service, pages=discovery_pages("dra"))


if __name__ == "__main__":
    main()
