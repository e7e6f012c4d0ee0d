import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "gpus.md"


def test_the_example_in_the_manual_runs(cuda, capsys):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
    exec(code, {})
    assert "linked by pinned memory" in capsys.readouterr().out
