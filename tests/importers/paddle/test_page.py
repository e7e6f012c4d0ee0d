"""docs/model-formats.md runs, and lists the operators that there are.

Run this file with Python to write the table again.
"""

import re
from pathlib import Path

from distrt.importers.paddle.forms import FORMS
from distrt.importers.paddle.table import SECTIONS, paddle_table

PAGE = Path(__file__).parents[3] / "docs" / "model-formats.md"
MARK = "<!-- operators -->\n"


def entry(row):
    old = [f"`{name}`" for name, form in sorted(FORMS.items()) if form.kind == row != name]
    if "." in row:  # no `.json` operator has this row
        return f"({', '.join(old)})" if old else ""
    return f"`{row}`" + (f" ({', '.join(old)})" if old else "")


def table():
    lines = [
        "| Kind | Operators |",
        "|---|---|",
        "| Control flow | `if` (`conditional_block`), `while`, `pylayer` |",
    ]
    for title, rows in SECTIONS.items():
        entries = map(entry, sorted(rows, key=lambda row: ("." in row, row)))
        lines.append(f"| {title} | {', '.join(filter(None, entries))} |")
    return "\n".join(lines) + "\n"


def test_the_table_of_operators_is_current():
    assert PAGE.read_text().partition(MARK)[2] == table(), f"run: python {__file__}"


def test_every_legacy_form_leads_to_a_row():
    assert {form.kind for form in FORMS.values()} <= paddle_table().rows.keys()


def test_the_code_on_the_page_runs(tmp_path, monkeypatch):
    from support.paddle_programs import copied

    copied("mlp", tmp_path / "export")
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(code, {})
    before, after = (tmp_path / folder / "mlp.pdiparams" for folder in ("export", "tuned"))
    assert before.read_bytes() != after.read_bytes()


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + table())
