import pytest

from distrt import Config
from distrt.driver.cluster.bootstrap import mismatches
from distrt.driver.cluster.ray_placement import neighbourly
from distrt.driver.cluster.resources import worker_specs


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({}, 0, [("cpu", 1, None)] * 4),
        ({}, 3, [("gpu", 1, 1)] * 3),
        ({"threads": 4}, 0, [("cpu", 4, None)] * 2),
        ({"device": "gpu", "stages": 3}, 2, [("gpu", 1, 0.5)] * 3),
        ({"device": ["cpu", "gpu"], "threads": [3, 1]}, 1, [("cpu", 3, None), ("gpu", 1, 1)]),
        ({"resources": [{"CPU": 2}, {"GPU": 0.25}]}, 1, [("cpu", 2, None), ("gpu", 1, 0.25)]),
    ],
)
def test_seats_on_a_cluster_of_eight_cpus(settings, gpus, expected):
    seats = worker_specs(Config(**settings), 8, gpus, is_private=False)
    assert [(seat.device, seat.threads, seat.resources.get("GPU")) for seat in seats] == expected


def test_only_equal_bundles_are_swapped():
    small, large = {"CPU": 1}, {"CPU": 2}
    assert neighbourly([small] * 4, dict(enumerate("abab"))) == [0, 2, 1, 3]
    assert neighbourly([small, large, small], dict(enumerate("aba"))) == [0, 1, 2]


def test_a_missing_library_or_another_major_version_is_named():
    driver = {"numpy": "2.4.0", "cloudpickle": "3.1", "numba": "0.68"}
    node = {"numpy": "1.26.4", "cloudpickle": "3.0", "numba": None}
    assert mismatches(driver, node) == [
        "numpy is 1.26.4 there and 2.4.0 on the driver",
        "numba is missing there and 0.68 on the driver",
    ]
