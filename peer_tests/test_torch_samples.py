"""torch's own samples of its operators: each is right, but for those listed as refused."""

import re
from pathlib import Path

import pytest

from peer_tests.torch_cases.samples import OPERATORS, is_refused, samples

pytestmark = pytest.mark.filterwarnings("ignore")

SET_ASIDE = ("Sparse tensors", "Complex numbers", "Factorisations")


def listed():
    """By heading and operator, the places of the refused samples, or None for all."""
    text = Path(__file__).with_name("torch_refusals.txt").read_text()
    return {
        heading: {
            name: list(map(int, places.split(","))) if places else None
            for name, _, places in (entry.partition(":") for entry in entries.split())
        }
        for heading, entries in re.findall(r"(?m)^# (.*)\n([^#]*)", text)
    }


SECTIONS = listed()


def expected_refusals(name, count, headings=SECTIONS):
    entries = [SECTIONS[one][name] for one in headings if name in SECTIONS[one]]
    return {place for places in entries for place in places or range(count)}


@pytest.mark.parametrize("name", OPERATORS)
def test_each_sample_is_right_or_listed_as_refused(name):
    chosen = samples(name)
    refused = {place for place, sample in enumerate(chosen) if is_refused(sample)}
    assert refused == expected_refusals(name, len(chosen))


def test_few_of_many_samples_are_refused():
    assert {name for names in SECTIONS.values() for name in names} <= OPERATORS.keys()
    counts = {name: len(samples(name)) for name in OPERATORS}
    total = sum(counts.values())
    refused, aside = (
        sum(len(expected_refusals(name, count, headings)) for name, count in counts.items())
        for headings in (SECTIONS, SET_ASIDE)
    )
    print(f"{refused} of {total} are refused, and {aside} of those are set aside")
    assert total >= 2400
    assert (refused - aside) / (total - aside) < 0.2
