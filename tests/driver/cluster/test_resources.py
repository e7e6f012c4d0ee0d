import importlib.util
import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace

import pytest

from distrt import Config
from distrt.driver.cluster.bootstrap import mismatches, package_files
from distrt.driver.cluster.resources import (
    fewer_workers,
    lent_worker_specs,
    sparing_a_cpu,
    worker_specs,
    workers_to_await,
)


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({}, 0, [("cpu", 1, None)] * 4),
        ({}, 3, [("gpu", 1, 1)] * 3),
        ({"tensor_parallel": 3}, 7, [("gpu", 1, 1)] * 6),
        ({"tensor_parallel": "auto", "stages": 2}, 7, [("gpu", 1, 1)] * 6),
        (
            {"tensor_parallel": 2, "replicas": 2, "device": ["cpu", "gpu"], "threads": [3, 1]},
            4,
            ([("cpu", 3, None)] * 2 + [("gpu", 1, 1)] * 2) * 2,
        ),
        ({"threads": 4}, 0, [("cpu", 4, None)] * 2),
        ({"device": "gpu", "stages": 3}, 2, [("gpu", 1, 1)] * 3),
        ({"stages": 8}, 1, [("gpu", 1, 1)] * 8),
        ({"device": "gpu"}, 0, [("gpu", 1, 1)]),
        ({"device": ["cpu", "gpu"], "threads": [3, 1]}, 1, [("cpu", 3, None), ("gpu", 1, 1)]),
        ({"resources": [{"CPU": 2}, {"GPU": 0.25}]}, 1, [("cpu", 2, None), ("gpu", 1, 0.25)]),
    ],
)
def test_seats_on_a_cluster_of_eight_cpus(settings, gpus, expected):
    seats = worker_specs(Config(**settings), 8, gpus, is_private=False)
    assert [(seat.device, seat.threads, seat.resources.get("GPU")) for seat in seats] == expected


def test_only_a_private_cluster_shares_its_cards_unasked():
    seats = worker_specs(Config(device="gpu", stages=3), 8, 2, is_private=True)
    assert [seat.resources["GPU"] for seat in seats] == [0.5] * 3


@pytest.mark.parametrize(
    ("rooms", "settings", "expected"),
    [
        ([{"CPU": 1}], {}, [{"CPU": 1}]),
        ([{"CPU": 0.5}], {}, [{"CPU": 0.5}]),
        ([{"CPU": 1}, {"CPU": 2}], {}, [{"CPU": 1}] * 3),
        ([{"CPU": 1, "GPU": 2}], {}, [{"CPU": 0, "GPU": 1}] * 2),
        ([{"CPU": 1}, {"GPU": 0.5}], {}, [{"CPU": 0, "GPU": 0.5}]),
        ([{"CPU": 4, "GPU": 1}], {"stages": 2, "threads": 2}, [{"CPU": 2, "GPU": 1}] * 2),
        ([{"GPU": 1}], {"stages": 2, "resources": {"GPU": 0.5}}, [{"CPU": 0, "GPU": 0.5}] * 2),
    ],
)
def test_seats_in_what_a_trial_has_reserved(rooms, settings, expected):
    assert [seat.resources for seat in lent_worker_specs(Config(**settings), rooms)] == expected


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({"stages": 2}, 0, [1, 1]),
        ({}, 0, [1] * 4),  # of which only those that leave a CPU free are taken
        ({"stages": 2, "threads": 2}, 0, [1, 2]),
        ({}, 4, [0, 1, 1, 1]),
        ({"stages": 2, "resources": {"CPU": 2}}, 0, [2, 2]),
    ],
)
def test_workers_spare_a_cpu_only_if_they_would_take_all(settings, gpus, expected):
    config = Config(**settings)
    seats = sparing_a_cpu(config, worker_specs(config, 4, gpus, is_private=False), 4)
    assert [seat.resources["CPU"] for seat in seats] == expected


@pytest.mark.parametrize(("coupling", "count"), [("refuse", 2), ("per_microbatch", 8)])
def test_replicas_that_decide_the_result_are_all_waited_for(coupling, count):
    assert workers_to_await(Config(stages=2, replicas="auto", batch_coupling=coupling), 8) == count


def test_a_missing_library_or_another_major_version_is_named():
    driver = {"numpy": "2.4.0", "cloudpickle": "3.1", "numba": "0.68"}
    node = {"numpy": "1.26.4", "cloudpickle": "3.0", "numba": None}
    assert mismatches(driver, node) == [
        "numpy is 1.26.4 there and 2.4.0 on the driver",
        "numba is missing there and 0.68 on the driver",
    ]


def test_fewer_workers_keep_the_timeout():
    assert fewer_workers(Config(stages=3, timeout=500), ["cpu"] * 3, 2).timeout == 500


def test_fewer_workers_keep_their_gpus_longest():
    config = Config(device=["cpu", "gpu", "cpu"], threads=[1, 2, 3], replicas=2)
    fewer = [fewer_workers(config, config.device * 2, count) for count in (3, 1)]
    assert [(one.device, one.threads) for one in fewer] == [
        (("cpu", "gpu", "gpu"), (1, 2, 2)),
        (("gpu",), (2,)),
    ]


def test_unlike_survivors_have_no_shards():
    config = Config(device=["cpu", "gpu"], tensor_parallel=2)
    fewer = fewer_workers(config, ["cpu", "cpu", "gpu", "gpu"], 3)
    assert (fewer.device, fewer.tensor_parallel) == (("cpu", "gpu", "gpu"), 1)


def test_a_checkout_without_symlinks_is_shipped_whole(tmp_path, monkeypatch):
    packages = [f"{name}/__init__.py" for name in ("distrt", "scheduler", "workers")]
    for name in (*packages, "distrt/scheduler", "distrt/workers", "workers/__pycache__/a.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def find_spec(name, *_):
        location = tmp_path / name.rpartition(".")[2] / "__init__.py"
        return importlib.util.spec_from_file_location(name, location) if location.exists() else None

    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "distrt")
        patch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), PathFinder])
        assert package_files() == {
            "distrt/__init__.py": tmp_path / "distrt/__init__.py",
            "distrt/scheduler/__init__.py": tmp_path / "scheduler/__init__.py",
            "distrt/workers/__init__.py": tmp_path / "workers/__init__.py",
        }
        (tmp_path / "workers/__init__.py").unlink()
        with pytest.raises(ModuleNotFoundError, match=r"distrt\.workers is missing"):
            package_files()
