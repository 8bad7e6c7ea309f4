"""Write the Python stubs beside each .proto file; with --check, only compare them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent
# NRI travels over ttrpc, so gRPC stubs for it would only mislead.
NOT_GRPC = {"nri.proto"}


def compile_protos(protos: list[Path], outputs: list[str], into: Path) -> None:
    plugins = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    flags = [f"--{output}_out={'quiet:' * output.startswith('mypy')}{into}" for output in outputs]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}", *flags, *protos],
        env={**os.environ, "PATH": plugins},
        check=True,
    )


def stubs_under(folder: Path) -> dict[Path, bytes]:
    found = [*folder.rglob("*_pb2*.py"), *folder.rglob("*_pb2*.pyi")]
    return {path.relative_to(folder): path.read_bytes() for path in found}


def generate() -> dict[Path, bytes]:
    protos = sorted(ROOT.rglob("*.proto"))
    served = [p for p in protos if p.name not in NOT_GRPC and "\nservice " in p.read_text()]
    with tempfile.TemporaryDirectory() as scratch:
        compile_protos(protos, ["python", "mypy"], Path(scratch))
        compile_protos(served, ["grpc_python", "mypy_grpc"], Path(scratch))
        return stubs_under(Path(scratch))


def main() -> None:
    wanted, present = generate(), stubs_under(ROOT)
    outdated = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if "--check" in sys.argv:
        if outdated:
            sys.exit(f"Run `make protos`; these are out of date: {', '.join(map(str, outdated))}")
        return
    for path in outdated:
        if path in wanted:
            (ROOT / path).write_bytes(wanted[path])
        else:
            (ROOT / path).unlink()


if __name__ == "__main__":
    main()
