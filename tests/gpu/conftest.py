"""Each test that asks for `cuda` runs twice: on the stand-in, and on a GPU if there is one."""

import functools
import shutil
import sys
from unittest import mock

import pytest

from distrt.errors import DeviceError
from distrt.kernels.cuda import cudnn
from distrt.kernels.cuda.backend import CudaBackend, device_count
from distrt.workers.transport import nccl, nccl_team, probe
from distrt.workers.transport.mesh import Listener
from distrt.workers.watch import Watch
from distrt.workers.worker import open_backend
from support import stand_in as stand_in_package
from support.links import End, together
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
    fresh = {"waits": [], "transfers": {}, "communicators": [], "faults": []}
    with mock.patch.multiple(STATE, devices=2, capacity=STATE.capacity, **fresh):
        yield STATE
        assert not STATE.faults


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
def with_cudnn(cuda):
    if cudnn.load() is None:
        pytest.skip("needs cuDNN 9")


@pytest.fixture
def backend(cuda):
    """On the last device, so that a call that forgets to select it goes to the wrong one."""
    return CudaBackend(device_count() - 1)


@pytest.fixture
def linked(request, monkeypatch):
    """`linked(*devices)[a][b]` is worker a's end of its link to b."""
    monkeypatch.setenv("STAND_IN_PEERS_ARE_THREADS", "1")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "")  # so that it is put back
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    monkeypatch.setattr(nccl_team, "PIECE_BYTES", 2**20 + 8)
    nccl.use_interface_of("127.0.0.1")
    made = []

    def make(*devices, nodes=None, watches=None, **settings):
        if "stand_in" in request.fixturenames:  # each worker gets its own number for its card
            cards = [device.removeprefix("gpu:").replace("cpu", "0") for device in devices]
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(cards))
            devices = [one if one == "cpu" else f"gpu:{n}" for n, one in enumerate(devices)]
        nodes = nodes or "a" * len(devices)
        doors = [Listener(node, "127.0.0.1", len(set(nodes)) > 1) for node in nodes]

        def connect(index):
            backend, watch = open_backend(devices[index]), watches[index] if watches else Watch()
            chooser = probe.Probe(index, nodes[index], backend, 60, **settings)
            addresses = [door.address for door in doors]
            links = doors[index].connect(index, addresses, b"secret", watch, 60, chooser.link)
            return {peer: End(link, watch, backend) for peer, link in links.items()}

        workers = together(*(functools.partial(connect, index) for index in range(len(devices))))
        made.extend(end.link for ends in workers for end in ends.values())
        return workers

    yield make
    for link in made:
        link.close()
