"""Costs that were measured at different times can be compared."""

from types import SimpleNamespace

import pytest

from distrt.driver.measured_costs import MeasuredCosts
from distrt.ir.strides import View
from distrt.ir.types import FLOAT32, TensorType
from distrt.opset.activations import Relu
from distrt.plan import Probe
from distrt.scheduler.cost import Device


def relu(size):
    return Probe(Relu(), ((FLOAT32, View.dense((size,))),), (TensorType((size,), FLOAT32),), False)


def costs_on_a_worker_that_takes(seconds_an_element):
    def call(commands):
        _, probes, _ = commands[0]
        return {0: [(probe.results[0].size * seconds_an_element, 64) for probe in probes]}

    cluster = SimpleNamespace(devices=[Device()], cores=2)
    return MeasuredCosts(SimpleNamespace(cluster=cluster, call=call))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_slow_spell_does_not_count_against_the_ops_timed_in_it(monkeypatch, tmp_path, threads):
    monkeypatch.setattr("distrt.driver.measured_costs.cache_folder", lambda: tmp_path)
    assert costs_on_a_worker_that_takes(1).of(Device(), [relu(10)]) == [(10, 64)]
    probes = [relu(size) for size in (7, 10, 20, 30)]
    costs = costs_on_a_worker_that_takes(2.5).of(Device(threads=threads), probes)
    assert [cost.seconds for cost in costs] == pytest.approx([7, 10, 20, 30])
