import contextlib
import signal

import pytest

_SHARED_RAY = contextlib.ExitStack()


def _runs_with_ray_tests(item):
    return any(map(item.get_closest_marker, ("ray", "deadline")))


def _shares_ray(item):
    return item is not None and "private_ray" in item.fixturenames


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """One process takes all of Ray's tests, so that two clusters never compete, and takes them
    first, since they are the longest group. Any other file stays whole, and compiles only once.
    """
    items.sort(key=lambda item: (not _runs_with_ray_tests(item), not _shares_ray(item)))
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        group = "ray" if _runs_with_ray_tests(item) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        if not _shares_ray(nextitem):
            _SHARED_RAY.close()


@pytest.fixture(scope="module")
def private_ray():
    """One private cluster for all the tests that ask for it, which run one after another."""
    from distrt.driver.cluster.ray_session import ray_session

    _SHARED_RAY.enter_context(ray_session("local", timeout=60))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Costs that were measured beside other tests must not steer the user's own plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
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
