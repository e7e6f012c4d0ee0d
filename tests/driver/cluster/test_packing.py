import pytest

from distrt.driver.cluster.packing import (
    arrange,
    fewest_rooms,
    most_cores_each,
    most_rooms,
    neighbourly,
)


def cpus(*amounts):
    return [{"CPU": amount} for amount in amounts]


@pytest.mark.parametrize(
    ("prefer", "expected"),
    [(fewest_rooms, [1, 1, 1, 1]), (most_rooms, [1, 0, 2, 1]), (most_cores_each, [1, 0, 1, 1])],
)
def test_each_preference_has_its_order(prefer, expected):
    assert arrange(cpus(1, 1, 1, 1), 1, cpus(2, 4, 1), prefer) == expected


def test_packing_goes_on_beside_earlier_workers():
    assert arrange(cpus(1, 1), 1, cpus(4, 1), fewest_rooms, tenants=[1]) == [1, 0]


def test_only_whole_sets_are_seated():
    assert arrange(cpus(1) * 6, 2, cpus(2, 3), fewest_rooms) == [1, 1, 1, 0]
    assert arrange(cpus(2, 2), 2, cpus(3, 1), fewest_rooms) == []


def test_a_small_worker_leaves_a_demanding_one_its_only_room():
    rooms = [{"CPU": 1, "GPU": 1}, {"CPU": 1}]
    assert arrange(rooms[::-1], 2, rooms, most_cores_each) == [1, 0]
    assert arrange(cpus(2, 3, 2), 3, cpus(4, 3), most_cores_each) == [0, 1, 0]


def test_fractions_fill_a_room_despite_rounding():
    assert arrange([{"GPU": 0.1}] * 11, 1, [{"GPU": 1}], fewest_rooms) == [0] * 10


def test_shards_share_a_room_where_they_can():
    assert arrange(cpus(1) * 4, 4, cpus(3, 3), fewest_rooms, shards=2) == [0, 0, 1, 1]
    assert arrange(cpus(1) * 4, 2, cpus(4, 4), most_rooms, shards=2) == [0, 0, 1, 1]
    assert arrange(cpus(1) * 4, 2, cpus(3, 1), fewest_rooms, shards=2) == [0, 0, 0, 1]
    assert neighbourly(cpus(1, 1, 1, 1), "abbc", shards=2) == [1, 2, 0, 3]


def test_only_equal_places_are_swapped():
    assert neighbourly(cpus(1, 1, 1, 1), "abab") == [0, 2, 1, 3]
    assert neighbourly(cpus(1, 2, 1), "aba") == [0, 1, 2]
