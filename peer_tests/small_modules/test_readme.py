import re
from pathlib import Path

import torch


def run(code):
    torch.manual_seed(0)
    exec(code, scope := {})
    return scope["model"]


def test_the_readmes_script_trains_as_it_does_without_the_line(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    page = (Path(__file__).parents[2] / "README.md").read_text()
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page)
    plain = run(re.sub(r".*# the added line", "", code))
    prepared = run(code)
    assert len(prepared.pipeline.workers) == 2
    prepared.close()
    torch.testing.assert_close(prepared.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)
