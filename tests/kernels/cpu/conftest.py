import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def _two_threads():
    """Other tests have one, with which no kernel shares its work."""
    with threadpool_limits(2):
        yield
