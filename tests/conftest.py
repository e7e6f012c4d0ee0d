import signal

import pytest


@pytest.fixture(scope="module")
def private_ray():
    """Keeps one private cluster up, so that a module's pipelines need not each start their own."""
    from distrt.driver.cluster.ray_session import ray_session

    with ray_session("local", timeout=60):
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Costs that were measured beside other tests must not steer the user's own plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distrt.driver.plans.profiler.cache_folder", tmp_path_factory.getbasetemp)
        yield


@pytest.fixture(autouse=True)
def _no_outside_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """A process that was started in the background ignores Ctrl-C."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
