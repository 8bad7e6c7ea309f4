python_sources(name="src", sources=["**/*.py", "**/*.pyi", "!tests/**"])

python_tests(
    name="tests",
    sources=["tests/**/test_*.py"],
    dependencies=[":src", "tests/testkit/pants_plugin.py:../testkit"],
)
