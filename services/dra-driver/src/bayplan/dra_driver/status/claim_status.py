"""Copies what the steps say about each device into its claim's `status.devices`."""

from bayplan.common.aio.latest import Latest, any_changed, versions_of
from bayplan.common.kube.client import ApiError, Json
from bayplan.dra.claims import Ref
from bayplan.dra.helper import Helper
from bayplan.dra_driver.state.prepared import PreparedClaims
from bayplan.dra_driver.state.records import Record
from bayplan.dra_driver.steps.network.attachments import tag_of

RETRY_SECONDS = 5.0


async def keep_claim_status(
    helper: Helper, prepared: PreparedClaims, lacking: Latest[frozenset[str]], leading: Latest[bool]
) -> None:
    """Runs apart from Prepare, so that no pod waits for the API server.

    It says nothing of an interface whose tag is in `lacking`, since its pod does not have it.
    """
    await leading.until(bool)
    await helper.discovery.api.until(bool)
    written: dict[Ref, list[Json]] = {}
    while True:
        seen, problems = versions_of(prepared.changed, lacking), []
        records = prepared.records.values()
        wanted = {r.claim: devices for r in records if (devices := _devices(r, lacking.value))}
        for claim in wanted.keys() | written.keys():
            if (devices := wanted.get(claim, [])) != written.get(claim):
                try:
                    await helper.claims.set_status(claim, devices)
                    written[claim] = devices
                except ApiError as error:
                    problems.append(f"the status of claim {claim} cannot be written: {error}")
        written = {claim: devices for claim, devices in written.items() if devices}
        helper.problems.set("claim-status", *sorted(problems)[:1])
        await any_changed(seen, within=RETRY_SECONDS if problems else None)


def _devices(record: Record, lacking: frozenset[str]) -> list[Json]:
    devices: dict[tuple[str, str], Json] = {}
    for grant in () if record.cleanup_error else record.grants:
        if (status := grant.added.status) and tag_of(grant) not in lacking:
            named = {"device": grant.device} | (
                {"shareID": grant.share_id} if grant.share_id else {}
            )
            devices.setdefault((grant.device, grant.share_id), named).update(status)
    return list(devices.values())
