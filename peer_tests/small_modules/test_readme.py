import re
from pathlib import Path

import pytest
import torch


def test_the_readmes_code_trains_as_torch_does(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    page, scope = (Path(__file__).parents[2] / "README.md").read_text(), {}
    torch.manual_seed(0)
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), scope)

    module, expected = scope["module"], []
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-2)
    for _ in scope["losses"]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(scope["x"]), scope["y"])
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert scope["losses"] == pytest.approx(expected, rel=1e-3)
