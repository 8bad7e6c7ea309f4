"""A NodeSLO's spec, merged over Koordinator's defaults."""

from bayplan.common.kube.client import Json


def _class_defaults(
    *,
    identity: int = 0,
    expeller: bool = False,
    cache_end: int = 100,
    watermark: tuple[int, int, int] = (0, 50, 0),
) -> Json:
    """With no arguments, the values that change nothing."""
    ratio, scale, adjustment = watermark
    return {
        "cpuQOS": {
            "enable": False,
            "groupIdentity": identity,
            "schedIdle": 0,
            "coreExpeller": expeller,
        },
        "resctrlQOS": {
            "enable": False,
            "catRangeStartPercent": 0,
            "catRangeEndPercent": cache_end,
            "mbaPercent": 100,
        },
        "memoryQOS": {
            "enable": False,
            "wmarkRatio": ratio,
            "wmarkScalePermill": scale,
            "wmarkMinAdj": adjustment,
            "minLimitPercent": 0,
            "lowLimitPercent": 0,
            "throttlingPercent": 0,
            "priorityEnable": 0,
            "priority": 0,
            "oomKillGroup": 0,
        },
    }


def _defaults() -> Json:
    return {
        "resourceUsedThresholdWithBE": {
            "enable": False,
            "cpuSuppressThresholdPercent": 65,
            "cpuSuppressPolicy": "cpuset",
            "memoryEvictThresholdPercent": 70,
            "cpuEvictPolicy": "evictByRealLimit",
        },
        "cpuBurstStrategy": {
            "policy": "none",
            "cpuBurstPercent": 1000,
            "cfsQuotaBurstPercent": 300,
            "cfsQuotaBurstPeriodSeconds": -1,
            "sharePoolThresholdPercent": 50,
        },
        "systemStrategy": {
            "minFreeKbytesFactor": 100,
            "watermarkScaleFactor": 150,
            "memcgReapBackGround": 0,
            "totalNetworkBandwidth": "0",
        },
        "extensions": {},
        "resourceQOSStrategy": {
            "policies": {"cpuPolicy": "groupIdentity"},
            "lsrClass": _class_defaults(identity=2, expeller=True, watermark=(95, 20, -25)),
            "lsClass": _class_defaults(identity=2, expeller=True, watermark=(95, 20, -25)),
            "beClass": _class_defaults(identity=-1, cache_end=30, watermark=(95, 20, 50)),
            "systemClass": _class_defaults(),
        },
    }


def merge_over_defaults(spec: Json) -> Json:
    """Set values win and lists replace. A block that is not enabled is reset to neutral."""
    merged = _merge(_defaults(), spec)
    for name in ("lsrClass", "lsClass", "beClass"):
        blocks = merged["resourceQOSStrategy"][name]
        for block, neutral in _class_defaults().items():
            if not blocks[block]["enable"]:
                blocks[block] = neutral
    return merged


def _merge(defaults: Json, given: Json) -> Json:
    merged = dict(defaults)
    for name, value in given.items():
        if isinstance(defaults.get(name), dict):
            merged[name] = _merge(defaults[name], value if isinstance(value, dict) else {})
        elif value is not None:
            merged[name] = value
    return merged
