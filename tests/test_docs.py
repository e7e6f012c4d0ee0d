"""The manual's code runs, its links lead somewhere, and its tables match the code."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

import distrt
from distrt.scheduler.schedules import SCHEDULES

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(p.relative_to(ROOT)) for p in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
# These need torch, model files or a stand-in GPU, and so are run beside the tests that have them.
RUN_ELSEWHERE = {
    "README.md",
    "docs/custom-operators.md",
    "docs/generation.md",
    "docs/gpus.md",
    "docs/large-models.md",
    "docs/model-formats.md",
    "docs/onnx.md",
    "docs/paddle-scripts.md",
    "docs/torch-scripts.md",
    "docs/torch.md",
    "docs/trainers.md",
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def python_blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", read(page))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", read(page))


def section(page, title):
    return prose(page).split(f"\n## {title}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("page", [p for p in PAGES if p not in RUN_ELSEWHERE and python_blocks(p)])
def test_the_code_on_a_page_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(python_blocks(page)), page, "exec"), {"__name__": __name__})


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = (ROOT / page).parent / name if name else ROOT / page
    if not anchor or not target.exists():
        return target.exists()
    titles = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`.*?`", "", prose(page)))
    assert {link for link in links if not resolves(page, link)} == set()


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((\S+\.md)\)", section("README.md", "Documentation")))
    assert listed >= {page for page in PAGES if page.startswith("docs/")}


def test_the_guide_gives_every_setting_with_its_default():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `(.*?)` \|", section("docs/guide.md", "Settings"))
    defaults = {field.name: field.default for field in dataclasses.fields(distrt.Config)}
    assert {name: ast.literal_eval(default) for name, default in rows} == defaults


def test_the_guide_names_every_error():
    named = set(re.findall(r"`(\w+Error)`", section("docs/guide.md", "Errors")))
    assert named == {name for name in vars(distrt.errors) if name.endswith("Error")}


def test_the_page_on_planning_lists_every_schedule():
    rows = re.findall(r'(?m)^\| `"(\w+)"` \| (\d) \|', section("docs/planning.md", "Schedules"))
    stages = {name: len(make(1, 1).owners) for name, make in SCHEDULES.items()}
    assert {name: int(count) for name, count in rows} == stages
