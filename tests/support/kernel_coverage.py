"""A plugin for whole runs, which fail if `make test-gpu` would leave a kernel of ours unlaunched.

A test that asks for `cuda` launches on a card what it launches on the stand-in.
"""

from pathlib import Path

import pytest

from distrt.kernels import cuda
from support.stand_in.kernels import kernel_names
from support.stand_in.machine import STATE

_SOURCES = (Path(cuda.__file__).parent / "source").iterdir()
_UNLAUNCHED = {name for path in _SOURCES for name in kernel_names(path.read_text())}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    STATE.launched.clear()
    result = yield
    if "cuda" in item.fixturenames:  # a report carries this from the other processes
        item.user_properties.append(("kernels", sorted(STATE.launched)))
    return result


def pytest_runtest_logreport(report):
    _UNLAUNCHED.difference_update(dict(report.user_properties).get("kernels", ()))


def pytest_sessionfinish(session, exitstatus):
    if _UNLAUNCHED and not exitstatus and not hasattr(session.config, "workerinput"):
        print(f"\nno test that asks for `cuda` launches these kernels: {sorted(_UNLAUNCHED)}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
