from bayplan.common.service import run_service
from bayplan.device_plugin.service import device_plugin
from bayplan.device_plugin.settings import Settings
from bayplan.hardware.discover.page import discovery_pages


def main() -> None:
    run_service("device-plugin", Settings, device_plugin, pages=discovery_pages("device-plugin"))


if __name__ == "__main__":
    main()
