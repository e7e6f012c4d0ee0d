import re
from xml.etree import ElementTree

import pytest

from distrt.errors import ArgumentError
from distrt.scheduler.mesh import Mesh
from distrt.scheduler.report import pictures
from distrt.scheduler.schedules import SCHEDULES
from distrt.scheduler.simulate import chain_of, simulate
from support.models import mlp


def spans_of(name, seconds=1e-3):
    """Two workers and two micro-batches, in passes of equal length."""
    schedule = SCHEDULES[name](2, 2)
    needs = chain_of(schedule)
    return simulate(schedule, needs, dict.fromkeys(needs, seconds))


def drawn(spans, tag):
    return ElementTree.fromstring(pictures.as_svg({"predicted": spans}, Mesh(2))).findall(
        f"{{*}}{tag}"
    )


@pytest.mark.parametrize(
    ("seconds", "ticks"),
    [(7e-6, "0 0.01 0.02 0.03 0.04"), (3.0, "0 5,000 10,000 15,000")],
)
def test_the_time_axis_has_round_ticks_at_any_scale(seconds, ticks):
    texts = [text.text for text in drawn(spans_of("1f1b", seconds), "text")]  # six passes long
    assert [text[:-3] for text in texts if re.fullmatch(r"\S+ ms", text)] == ticks.split()


@pytest.mark.parametrize(("name", "splits"), [("1f1b", False), ("zero_bubble", True)])
def test_the_key_names_only_the_passes_that_are_drawn(name, splits):
    spans = spans_of(name)
    assert ("weight gradients" in [text.text for text in drawn(spans, "text")]) == splits
    assert ("W weight gradients" in pictures.as_text(spans, Mesh(2))[-1]) == splits


def test_a_workers_two_stages_have_different_shades():
    boxes = drawn(spans_of("zero_bubble_v"), "rect")
    fills = {box.findtext("{*}title"): box.get("fill") for box in boxes}
    first, second, _, last = (
        fills[f"the forward pass of stage {stage}, micro-batch 0: 1.0 ms"] for stage in range(4)
    )
    assert first == second != last


def test_a_timeline_that_cannot_be_written_names_its_path(tmp_path):
    case = mlp(4)
    with case.pipeline() as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
        with pytest.raises(ArgumentError, match=r"cannot write .*absent"):
            pipeline.timeline(tmp_path / "absent" / "step.svg")
