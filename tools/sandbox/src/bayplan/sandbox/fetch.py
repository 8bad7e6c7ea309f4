"""Ways to get a program into a folder. None of them installs anything on the host."""

import asyncio
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import PIPE, Popen

from bayplan.sandbox.errors import SandboxError, run

DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
PROGRESS_PACKAGES = 200


def from_conda(specs: list[str], into: Path, cache: Path) -> None:
    """conda-forge's packages, with all that they depend on."""
    # In a process of its own, because rattler's threads can crash an interpreter as it exits.
    run([sys.executable, "-m", __name__, into, cache, *specs])


async def _install_from_conda(into: Path, cache: Path, specs: list[str]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, into, cache_dir=cache / "packages", show_progress=False)


def from_apt(
    packages: list[str], into: Path, *, debian_suite: str = "", self_contained: bool = False
) -> None:
    """Unpack packages from the host's own mirror, by way of a private apt state.

    The host's suite comes with whatever libraries the host lacks. Another Debian suite's
    packages come alone, so they must need nothing newer than the host has. `self_contained`
    brings every dependency instead, down to the C library.
    """
    if not shutil.which("apt-get"):
        raise SandboxError("apt: this is not Debian or Ubuntu")
    state = into / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    settings = {
        "Dir::State::Lists": state / "lists",
        "Dir::Cache": state,
        "Debug::NoLocking": "true",
        "APT::Sandbox::User": "root",
        "APT::Install-Recommends": "false",
        "Acquire::Languages": "none",
    }
    if debian_suite:
        mirror = f"deb [signed-by={DEBIAN_KEYRING}] {_debian_mirror()}"
        suites = {debian_suite, debian_suite.removesuffix("-backports")}
        (state / "sources.list").write_text("".join(f"{mirror} {each} main\n" for each in suites))
        settings["APT::Default-Release"] = debian_suite
        settings |= {"Dir::Etc::SourceList": state / "sources.list", "Dir::Etc::SourceParts": "-"}
    if self_contained:
        settings["Dir::State::status"] = os.devnull
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    failure = None
    try:
        run([*apt, "update"])
    except SandboxError as error:
        failure = error  # An unrelated source may be broken; only the download tells.
    try:
        run([*apt, "download", *packages], cwd=state / "archives")
        if self_contained or not debian_suite:
            run([*apt, "install", "--yes", "--download-only", *packages])
    except SandboxError as error:
        raise failure or error from None
    for package in (state / "archives").glob("*.deb"):
        run(["dpkg-deb", "--extract", package, into])
    shutil.rmtree(state)


def _debian_mirror() -> str:
    release = platform.freedesktop_os_release()
    if release["ID"] == "debian":
        sources = run(["apt-get", "--print-uris", "update"])
        suite = re.escape(release.get("VERSION_CODENAME", "stable"))
        if found := re.search(rf"'(\S+)/dists/(?:{suite}|stable)/InRelease'", sources):
            return found[1]
    raise SandboxError("apt: no Debian mirror is configured")


def from_go(commands: list[str], version: str, into: Path, go: Path) -> None:
    """Build commands of one Go module."""
    environment = {**os.environ, "CGO_ENABLED": "0"}
    module = into / "module"
    module.mkdir()
    for arguments in (
        ["mod", "init", "tools"],
        ["get", "-tool", *(f"{command}@{version}" for command in commands)],
        ["build", "-o", f"{into}/bin/", "tool"],
    ):
        run([go, *arguments], cwd=module, env=environment)
    shutil.rmtree(module)


def kubernetes_from_go(
    commands: Sequence[str], version: str, into: Path, go: Path, progress: Callable[[str], None]
) -> None:
    """Build commands of a Kubernetes release, such as 1.37.2, as the tools of an empty module.

    Kubernetes' go.mod takes k8s.io/api and its kin from folders that the published module lacks.
    Each is also published by itself, as v0.37.2.
    """
    module = into / "module"
    module.mkdir()
    environment = {**os.environ, "CGO_ENABLED": "0", "GOFLAGS": "-mod=mod"}

    def call(*arguments: str) -> str:
        return run([go, *arguments], cwd=module, env=environment)

    major, minor, patch = version.split(".")
    release = f"k8s.io/kubernetes@v{version}"
    call("mod", "init", "tools")
    go_mod = call("list", "-m", "-f={{.GoMod}}", release).strip()
    theirs = json.loads(call("mod", "edit", "-json", go_mod))
    staged = [r["Old"]["Path"] for r in theirs["Replace"] if r["New"]["Path"].startswith("./")]
    call(
        *("mod", "edit", f"-go={theirs['Go']}", f"-require={release}"),
        *(f"-replace={path}={path}@v0.{minor}.{patch}" for path in staged),
        *(f"-tool=k8s.io/kubernetes/cmd/{command}" for command in commands),
    )
    progress("Downloading Go modules")
    packages = len(call("list", "-deps", "tool").split())
    stamps = {"gitVersion": f"v{version}", "gitMajor": major, "gitMinor": minor}
    stamping = " ".join(f"-X k8s.io/component-base/version.{k}={v}" for k, v in stamps.items())
    build = [str(go), "build", "-v", "-gcflags=all=-dwarf=false", f"-ldflags=-s -w {stamping}"]
    progress(f"Compiling {packages} packages, less those that Go has cached")
    build += ["-o", f"{into}/bin/", "tool"]
    said = []  # With -v, Go names each package as it compiles it.
    with Popen(build, cwd=module, env=environment, stderr=PIPE, text=True) as building:
        for line in building.stderr or ():
            said.append(line)
            if len(said) % PROGRESS_PACKAGES == 0:
                progress(f"Compiled {len(said)} of {packages} packages")
    if building.returncode:
        raise SandboxError(f"go build exited {building.returncode}:\n{''.join(said)[-3000:]}")
    shutil.rmtree(module)


if __name__ == "__main__":
    try:
        asyncio.run(_install_from_conda(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    except Exception as error:  # rattler's errors share no base class.
        print(f"conda-forge: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
