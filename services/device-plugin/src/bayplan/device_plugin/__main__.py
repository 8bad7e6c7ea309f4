from bayplan.common.service import run_service
from bayplan.device_plugin.service import device_plugin
from bayplan.device_plugin.settings import Settings


def main() -> None:
    run_service("device-plugin", Settings, device_plugin)


if __name__ == "__main__":
    main()
