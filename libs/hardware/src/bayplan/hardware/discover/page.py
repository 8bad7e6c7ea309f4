"""The page through which `bayplan discover --node` has a device service survey its node."""

import msgspec

from bayplan.common.aio.threads import in_own_thread
from bayplan.common.inspection.pages import Page
from bayplan.common.settings import ServiceSettings
from bayplan.hardware.device import Door

PAGE = "discover"


def discovery_pages(door: Door) -> dict[str, Page]:
    async def discover(settings: ServiceSettings) -> bytes:
        # It is seldom asked for, so a service does not load it until then.
        from bayplan.hardware.discover.survey import survey

        return msgspec.json.encode(await in_own_thread(lambda: survey(settings.sysroot, door)))

    return {PAGE: discover}
