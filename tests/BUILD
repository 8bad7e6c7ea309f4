python_test_utils(name="testkit", sources=["**/*.py", "!**/test_*.py"])

# These need root and the whole checkout: `make test` runs them.
python_tests(name="end-to-end", sources=["**/test_*.py"], skip_tests=True)
