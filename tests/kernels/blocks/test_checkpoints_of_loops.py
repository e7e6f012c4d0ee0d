import math

import pytest

from distrt.kernels.blocks.checkpoints import states_in_reverse


class Counting:
    """A loop whose state is the number of turns that it has taken."""

    def __init__(self, turns, count):
        self.turns, self.at, self.taken, self.saved = turns, 0, 0, [None] * count

    def turn(self):
        self.at, self.taken = self.at + 1, self.taken + 1

    def save(self, number):
        self.saved[number] = self.at

    def load(self, number):
        self.at = self.saved[number]

    def reverse(self):
        actions = lambda: self.at < self.turns, self.turn, self.save, self.load
        return [self.at for _ in states_in_reverse(*actions, len(self.saved))]


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_every_state_is_visited_in_reverse_in_the_fewest_turns(count):
    for turns in [*range(50), 300]:
        loop = Counting(turns, count)
        assert loop.reverse() == list(range(turns))[::-1]
        # The least that any schedule needs, after one run that counts the turns.
        repeats = next(r for r in range(999) if math.comb(count + r, count) >= turns)
        least = repeats * turns - math.comb(count + repeats, count + 1)
        assert loop.taken == turns + (least if turns > count else 0)
