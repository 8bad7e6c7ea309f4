"""python -m hardware FOLDER-OR-FILE [PYTEST'S ARGUMENTS]"""

import sys
from pathlib import Path

from bayplan.sandbox import boot, toolchain
from bayplan.sandbox.errors import SandboxError
from bayplan.sandbox.options import Options
from hardware.guest import run_in_guest

SHORT = Path(__file__).resolve().with_name("short")
PYTEST = (
    *(sys.executable, "-m", "pytest", "-c", "/dev/null", "--rootdir=.", "--noconftest", "-sv"),
    *("-p", "no:cacheprovider", "-p", "pytest_asyncio.plugin", "-p", "hardware.fixtures"),
    *("-o", "asyncio_mode=auto", "-o", "asyncio_default_fixture_loop_scope=function"),
    *("-o", "python_files=check_*.py", "--import-mode=importlib", "--tb=short"),
    *("-o", "markers=slow: left out of CI"),
)


def main(cases, *arguments):
    if not Path(cases.partition("::")[0]).resolve().is_relative_to(SHORT):
        options = Options(kubernetes=toolchain.NEWEST_KUBERNETES, cgroup_driver="systemd")
        boot.fetch_programs(options, print)
        toolchain.program("crun")
    else:
        arguments = ("-o", "faulthandler_timeout=45", *arguments)  # Shows where a case hangs.
    return run_in_guest([*PYTEST, cases, *arguments])


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except SandboxError as error:
        sys.exit(str(error))
