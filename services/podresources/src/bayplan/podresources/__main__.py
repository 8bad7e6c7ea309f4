"""bayplan-podresources."""

from bayplan.common.service import run_service
from bayplan.podresources.service import Settings, service


def main() -> None:
    run_service("podresources", Settings, service)


if __name__ == "__main__":
    main()
