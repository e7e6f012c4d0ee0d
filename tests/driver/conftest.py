import pytest

from support.reaper import Reaper


@pytest.fixture
def reaper(monkeypatch):
    return Reaper(monkeypatch)


@pytest.fixture(params=["by the workers", "through the driver"])
def route(request, monkeypatch):
    """Even tiny tensors go to files, in several pieces, which the workers reach or do not."""
    monkeypatch.setattr("distrt.driver.state.sources.SMALL_BYTES", 1)
    monkeypatch.setattr("distrt.tensor_files.PIECE_BYTES", 104)
    if request.param == "through the driver":
        monkeypatch.setattr("distrt.workers.files.reach", lambda witness: None)
    return request.param
