import pytest

from support.reaper import Reaper


@pytest.fixture
def reaper(monkeypatch):
    return Reaper(monkeypatch)
