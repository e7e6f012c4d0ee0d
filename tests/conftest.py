import pytest


@pytest.fixture(scope="module")
def private_ray():
    """Keeps one private cluster up, so that a module's pipelines need not each start their own."""
    from distrt.driver.ray_session import ray_session

    with ray_session("local", timeout=60):
        yield


@pytest.fixture(autouse=True)
def _no_outside_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
