import re
from pathlib import Path

import pytest
import torch


@pytest.mark.ray
def test_the_pages_script_trains_as_it_does_without_the_added_line(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/torch-scripts.md").read_text()
    code = "\n".join(re.findall(r"(?s)```python\n(.*?)```", page))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    outcomes = []
    for script in (code, re.sub(r".*(distrt|close\(\)).*", "", code)):
        torch.manual_seed(0)
        exec(script, scope := {})
        outcomes.append([scope["losses"], torch.load("model.pt"), scope["model"].state_dict()])
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)
