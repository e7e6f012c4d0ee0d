"""Each test that asks for `cuda` runs twice: on the stand-in, and on a GPU if there is one."""

import functools
import shutil
import sys
from unittest import mock

import pytest

from distrt.errors import DeviceError
from distrt.kernels.cuda.backend import CudaBackend, device_count
from support import stand_in as stand_in_package
from support.stand_in.machine import STATE

_DEVICES = ["stand-in", pytest.param("hardware", marks=pytest.mark.gpu)]


@functools.cache
def _why_no_gpu():
    try:
        device_count()
    except DeviceError as error:
        return str(error)
    return None


def _require_compiler():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the stand-in needs Linux and g++")


@pytest.fixture(scope="session")
def hardware():
    if _why_no_gpu():
        pytest.skip(_why_no_gpu())


@pytest.fixture
def stand_in(monkeypatch):
    """Makes `cupy` the stand-in, and gives its state."""
    _require_compiler()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, module in stand_in_package.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(STATE.local, "device", 0, raising=False)
    with mock.patch.multiple(STATE, devices=2, capacity=STATE.capacity, waits=[]):
        yield STATE


@pytest.fixture(params=_DEVICES)
def cuda(request):
    """Says which of the two `cupy` is."""
    request.getfixturevalue(request.param.replace("-", "_"))
    return request.param


@pytest.fixture(scope="module", params=_DEVICES)
def cuda_environment(request, tmp_path_factory):
    """As `cuda`, for other processes: the variables under which they, and Ray, see the GPUs."""
    if request.param == "hardware":
        request.getfixturevalue("hardware")
        return {}
    _require_compiler()
    return {
        "PYTHONPATH": stand_in_package.search_path(tmp_path_factory.mktemp("stand-in")),
        "CUDA_VISIBLE_DEVICES": "2,3",
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}',
    }


@pytest.fixture
def backend(cuda):
    """On the last device, so that a call that forgets to select it goes to the wrong one."""
    return CudaBackend(device_count() - 1)
