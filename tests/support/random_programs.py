"""Random programs, batches, settings and schedules, each drawn from a seeded generator."""

import graphlib
import itertools

import numpy as np

import distrt
from distrt import ops
from distrt.scheduler.schedules import SCHEDULES
from support.models import Case

CLASSES = 7
STATISTICS = ("mean", "variance")


def attend(x, other, w, b):
    q, k = ((one @ w).reshape(*x.shape[:2], 2, -1).transpose(0, 2, 1, 3) for one in (x, other))
    return ops.attention(q, k, q, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)


def dropout(x, other, w, b):
    return ops.dropout(x, 0.3) + other


def select(x, other, w, b):
    return ops.where(other > 0, x, ops.stop_gradient(other) * b)


SMOOTH_STEPS = (
    attend,
    lambda x, other, w, b: ops.gelu(distrt.linear(x, w, b)) + other,
    lambda x, other, w, b: ops.tanh(x.reshape(-1, len(w)) @ w.T).reshape(x.shape),
    lambda x, other, w, b: (
        (x.transpose(1, 0, 2).reshape(-1, len(w)) @ w)
        .reshape(x.shape[1], -1, len(w))
        .transpose(1, 0, 2)
    ),
    lambda x, other, w, b: ops.layer_norm(x + other, b, w[0]),
    lambda x, other, w, b: x * ops.sigmoid(other) + b,
    lambda x, other, w, b: ops.softmax(x, axis=1) + other.mean(1, keepdims=True),
    lambda x, other, w, b: ops.concat([x[..., :1], other[:, ::-1, 1:]], -1),
    lambda x, other, w, b: x @ ops.tanh(w @ w),
)
STEPS = (*SMOOTH_STEPS, select)


class RandomProgram:
    """Steps read any earlier value and any weight, which makes skips and ties.

    With `statistics_of`, a batch norm in the middle updates running statistics, which the first
    step, the last and some others read. Those of "weights" can be had from any micro-batch; those
    of "activations" need the whole batch.
    """

    def __init__(self, random, steps=STEPS, width=4, statistics_of=None):
        count = random.integers(6, 12)
        self._steps = [steps[index] for index in random.integers(len(steps), size=count)]
        self._skips = random.integers(np.arange(count) + 1)
        self._matrices, self._vectors = random.integers([4, 3], size=(count, 2)).T
        self._statistics_of = statistics_of
        self._writer = random.integers(1, count - 1)
        self._readers = {0, count - 1, *random.integers(count, size=2)}
        self._taps = random.choice(count, 2, replace=False) + 1

        shapes = {"table": (CLASSES, width)} | {f"b{i}": (width,) for i in range(3)}
        self.weights = {name: random.normal(0, 0.6, shape) for name, shape in shapes.items()}
        for i in range(4):
            self.weights[f"w{i}"] = random.normal(0, 1.2 / width**0.5, (width, width))
        if statistics_of:
            self.weights |= {name: random.uniform(0.5, 1.5, width) for name in STATISTICS}

    def logits(self, p, ids):
        return self.outputs(p, ids)[0]

    def outputs(self, p, ids):
        """The logits, and two of the values on the way."""
        values = [ops.embedding(ids, p["table"])]
        for index, step in enumerate(self._steps):
            w, b = p[f"w{self._matrices[index]}"], p[f"b{self._vectors[index]}"]
            x = step(values[-1], values[self._skips[index]], w, b)
            values.append(self._use_statistics(index, p, x, w) if self._statistics_of else x)
        return values[-1] @ p["table"].T, *(values[tap] for tap in self._taps)

    def layer(self, fn):
        layer = distrt.trace(fn, self.weights)
        for name, parameter in layer.parameters().items():
            parameter.stop_gradient = name in STATISTICS
        return layer

    def tensors(self):
        """The weights, for the eager tape."""
        return {
            name: distrt.Tensor(weight, stop_gradient=name in STATISTICS)
            for name, weight in self.weights.items()
        }

    def _use_statistics(self, index, p, x, w):
        def normalise(rows):
            return ops.batch_norm(rows, p["mean"], p["variance"], momentum=0.5, axis=-1)

        if index == self._writer:
            x = x @ normalise(w) / 2 if self._statistics_of == "weights" else normalise(x)
        return x * p["variance"] + p["mean"] if index in self._readers else x


def random_batch(random, shape=None):
    """Token ids, and labels of which some are masked."""
    shape = shape or (random.integers(1, 10), random.integers(1, 5))
    ids, labels = random.integers(CLASSES, size=(2, *shape))
    labels[random.random(shape) < 0.3] = -100
    labels[-1, -1] = 0
    return ids, labels


def permuted_case(random, program):
    """Each input has its axes in an order of its own, and most sizes are equal by chance."""
    width = len(program.weights["b0"])
    rows, length = random.choice([width, width, CLASSES, 3], 2)
    ids, labels = random_batch(random, (rows, length))
    state, mask = random.normal(size=(rows, 2, width)), random.normal(size=(length, length))
    orders = [random.permutation(one.ndim) for one in (state, mask, ids, labels)]
    state, mask, ids, labels = map(np.transpose, (state, mask, ids, labels), orders)

    def fn(p, state, mask, ids):
        pairs = zip((state, mask, ids), orders, strict=False)
        state, mask, ids = (one.transpose(*np.argsort(order).tolist()) for one, order in pairs)
        first = (state[:, :1] * state[:, 1:]) @ p["table"].T
        return ops.softmax(mask, -1) @ program.logits(p, ids) + first

    def loss(logits, labels, weights):
        return ops.cross_entropy(logits * weights, labels.transpose(*orders[3].tolist()))

    targets = labels, random.uniform(size=CLASSES)
    return Case(fn, program.weights, (state, mask, ids), targets, loss)


def random_cuts(random, layer, ids, settings):
    """As many as `settings` call for, anywhere."""
    schedule = settings["schedule"]
    if isinstance(schedule, str):
        schedule = SCHEDULES[schedule](settings["workers"], 1)
    places = np.arange(1, len(layer.program(ids).operations))
    return np.sort(random.choice(places, len(schedule.owners) - 1, replace=False)).tolist()


def named_settings(random, most_microbatches=6, most_replicas=3):
    return {
        "workers": int(random.integers(1, 4)),
        "microbatches": int(random.integers(most_microbatches)) + 1,
        "schedule": str(random.choice(list(SCHEDULES))),
        "replicas": min(int(random.choice([1, 1, 2, 3])), most_replicas),
        "recompute": bool(random.integers(2)),
    }


def custom_settings(random, most_microbatches=4, most_replicas=2):
    stages = int(random.integers(1, 5))
    return {
        "schedule": random_schedule(random, stages, int(random.integers(most_microbatches)) + 1),
        "replicas": min(int(random.choice([1, 1, 2])), most_replicas),
        "recompute": (random.random(stages) < 0.3).tolist(),
    }


def random_schedule(random, stages, microbatches):
    """Any stages on any worker, and their passes in any order that the data allows."""
    workers, is_split = random.integers(stages) + 1, random.random() < 0.5
    owners = random.permutation([*range(workers), *random.integers(workers, size=stages - workers)])
    graph = graphlib.TopologicalSorter()
    for microbatch in range(microbatches):
        there = [("forward", stage, microbatch) for stage in range(stages)]
        back = [("backward", stage, microbatch) for stage in reversed(range(stages))]
        for earlier, later in itertools.pairwise(there + back):
            graph.add(later, earlier)
        for stage in range(stages) if is_split else ():
            graph.add(("weight", stage, microbatch), ("backward", stage, microbatch))
    graph.prepare()
    orders, ready = [[] for _ in range(workers)], []
    while graph.is_active():
        ready += graph.get_ready()
        action = ready.pop(random.integers(len(ready)))
        orders[owners[action[1]]].append(action)
        graph.done(action)
    return distrt.Schedule(orders)
