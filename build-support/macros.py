# ruff: noqa: F821
"""Macros for BUILD files. Their globs are recursive, so a new file needs no change to any BUILD."""


def source_root():
    """Everything in a src/ folder. Pants finds a source root only from a BUILD file inside it."""
    python_sources(sources=["**/*.py"])
    resources(name="data", sources=["**/*", "!**/*.py", "!BUILD"])


def component(test_dependencies=()):
    """The tests in tests/, with their data."""
    python_test_utils(name="test-support", sources=["tests/**/*.py", "!tests/**/test_*.py"])
    files(name="test-data", sources=["tests/**/*", "!tests/**/*.py"])
    # Tests run the examples, and those that the docs show.
    shared = ["tests/testkit/pants_plugin.py:../testkit", "//:docs", "//:examples"]
    python_tests(
        name="tests",
        sources=["tests/**/test_*.py"],
        dependencies=["./src", "./src:data", ":test-data", *shared, *test_dependencies],
    )


def service(name, dependencies=(), test_dependencies=()):
    """A component that is also dist/bayplan-NAME.pex."""
    component(test_dependencies=[f"deploy:{name}-rbac", *dependencies, *test_dependencies])
    type_stubs = [f"!!//:pins#types-{stubbed}" for stubbed in ("grpcio", "protobuf", "pyyaml")]
    pex_binary(
        name="pex",
        entry_point=f"bayplan.common.launch:{name.replace('-', '_')}",
        dependencies=["./src", "./src:data", *type_stubs, *dependencies],
        output_path=f"bayplan-{name}.pex",
        complete_platforms=["build-support:platform"],
        execution_mode="venv",
        shebang="/usr/bin/env python3.11",
    )
