import pytest

from testkit.walkthrough import follow


@pytest.mark.timeout(1200)  # It may fetch Kubernetes, or wait for its turn at the sandbox.
def test_the_pages_commands_print_what_it_shows():
    follow("walkthrough-shares.md")
