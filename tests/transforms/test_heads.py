"""An output layer that runs in chunks gives what the eager tape does, in less memory."""

import itertools

import numpy as np
import pytest

import distrt
from distrt import ops
from distrt.errors import IndexRangeError
from distrt.ir.types import BFLOAT16
from distrt.opset.collectives import CollectiveOp
from distrt.opset.packed import Unpack
from distrt.opset.quantise import scheme
from distrt.schedule import Phase
from distrt.scheduler import passes
from distrt.scheduler.choice import CallSpec
from distrt.scheduler.memory import lay_out
from distrt.transforms.heads import chunks, find
from support import onnx_models
from support.models import assert_same, gradients, normal

CLASSES, WIDTH = 21, 6
RANDOM = np.random.default_rng(0)
IDS, LABELS = RANDOM.integers(CLASSES, size=(2, 5, 4))
PADDED = np.where(RANDOM.random(LABELS.shape) < 0.3, -100, LABELS)
WEIGHTS = normal(
    0,
    table=(CLASSES, WIDTH),
    inner=(WIDTH, WIDTH),
    head=(WIDTH, CLASSES),
    bias=(CLASSES,),
    down=(WIDTH, 2),
    up=(2, CLASSES),
)


pytestmark = pytest.mark.usefixtures("estimated_costs")


@pytest.fixture
def found(monkeypatch):
    """With chunks of three rows. Gives the number of heads in the last program."""
    monkeypatch.setattr(find, "LEAST_CLASSES", CLASSES - 3)
    for name, value in {"_LEAST_ROWS": 3, "_CPU_LOGITS": 1, "_TILE": 1}.items():
        monkeypatch.setattr(chunks, name, value)
    heads = []

    def noting(program):
        heads[:] = find.find_heads(program)
        return heads

    monkeypatch.setattr(passes, "find_heads", noting)
    return lambda: len(heads)


@pytest.fixture
def exchanged(monkeypatch):
    """The length of the last axis of all that shards exchange inside a pass."""
    lengths, make_stages = set(), passes.make_stages

    def noting(*arguments):
        stages = make_stages(*arguments)
        programs = filter(
            None, (one for stage in stages for one in (stage.forward, stage.backward))
        )
        for operation in (one for program in programs for one in program.operations):
            if isinstance(operation.op, CollectiveOp):
                lengths.update(operation.operands[0].type.shape[-1:])
        return stages

    monkeypatch.setattr(passes, "make_stages", noting)
    return lengths


def hidden(p, ids):
    return ops.tanh(p["table"][ids] @ p["inner"])


def tied(p, ids):
    return hidden(p, ids) @ p["table"].T + p["bias"]


def low_rank(p, ids):
    x = hidden(p, ids)
    return (x.reshape(-1, WIDTH) @ p["head"]).reshape(*ids.shape, -1) + x @ p["down"] @ p["up"] * 2


def shifted(logits, labels, **options):
    return ops.cross_entropy(logits[:, :-1], labels[:, 1:], **options)


def smoothed(p, ids, labels):
    """With classes on the second axis, as torch and ONNX have them."""
    scores = ops.log_softmax(tied(p, ids).swapaxes(1, 2) * p["bias"][:, None], 1)
    picked = ops.take_along_axis(scores, abs(labels[:, None]) % CLASSES, 1)[:, 0] * (labels >= 0)
    return -(0.9 * picked + 0.1 * scores.mean(1)).mean()


def plain(p, ids, labels):
    return ops.cross_entropy(tied(p, ids), labels)


def preferred(p, ids, labels):
    """Its gradient needs the losses."""
    return ops.tanh(shifted(tied(p, ids), labels, reduction="none").sum(1) / 9).mean()


def weighed(p, ids, labels):
    losses = ops.cross_entropy(tied(p, ids), labels, reduction="none")
    return shifted(low_rank(p, ids) * losses[..., None], labels)


FUSED = {
    "plain": plain,
    "shifted": lambda p, ids, y: shifted(tied(p, ids), y, reduction="sum") / 7,
    "last token": lambda p, ids, y: ops.cross_entropy(tied(p, ids)[:, -1], y[:, 0]),
    "capped": lambda p, ids, y: shifted(ops.tanh(tied(p, ids) / 3) * 3, y),
    "low rank": lambda p, ids, y: shifted(low_rank(p, ids), y),
    "time first": lambda p, ids, y: ops.cross_entropy(tied(p, ids).swapaxes(0, 1), y.T),
    "fewer classes": lambda p, ids, y: ops.cross_entropy(tied(p, ids)[..., :-2], y % 9),
    "heat by row": lambda p, ids, y: shifted(tied(p, ids) * hidden(p, ids)[..., :1], y),
    "by position": lambda p, ids, y: shifted(tied(p, ids) + p["head"][:4], y),
    "made weight": lambda p, ids, y: shifted(hidden(p, ids) @ ops.tanh(p["head"]), y),
    "penalty": lambda p, ids, y: plain(p, ids, y) + (p["head"] ** 2).sum(),
    "smoothed": smoothed,
    "class weights": lambda p, ids, y: shifted(tied(p, ids), y, weight=WEIGHTS["bias"] ** 2),
    "smoothed by option": lambda p, ids, y: shifted(
        tied(p, ids), y, weight=WEIGHTS["bias"] ** 2, label_smoothing=0.1
    ),
    "margin": lambda p, ids, y: ops.cross_entropy(z := tied(p, ids), y) + z.max(-1).mean(),
    "weighed by another": weighed,
    "preferred": preferred,
    "two heads": lambda p, ids, y: plain(p, ids, y) + shifted(low_rank(p, ids), y),
}
LEFT_ALONE = {
    "read again": lambda p, ids, y: shifted(z := tied(p, ids), y) + (z * z).mean(),
    "other rows": lambda p, ids, y: shifted(z := tied(p, ids), y) + ops.cross_entropy(z, y),
    "mixed rows": lambda p, ids, y: ops.cross_entropy(
        (z := tied(p, ids))[:, 1:] + z[:, :-1], y[:, 1:]
    ),
    "other axis": lambda p, ids, y: ops.log_softmax(tied(p, ids), 1).sum(2).mean(),
    "few classes": lambda p, ids, y: ops.cross_entropy(hidden(p, ids) @ p["inner"], y % WIDTH),
}
SETTINGS = [
    {"stages": 1, "microbatches": 1},
    {"stages": 2, "microbatches": 3, "schedule": "zero_bubble"},
    {"stages": 3, "microbatches": 2, "recompute": True},
]


def on_tape(function, labels=PADDED, weights=WEIGHTS):
    tensors = {name: distrt.Tensor(one, stop_gradient=False) for name, one in weights.items()}
    loss = function(tensors, distrt.Tensor(IDS), distrt.Tensor(labels))
    loss.backward()
    return loss.item(), gradients(tensors)


def in_pipeline(function, labels=PADDED, weights=WEIGHTS, **settings):
    layer = distrt.trace(function, weights)
    with distrt.Pipeline(layer, cluster="inprocess", **settings) as pipeline:
        return pipeline.forward_backward((IDS, labels)).loss, gradients(layer.parameters())


@pytest.mark.parametrize("settings", SETTINGS, ids=["whole", "zero_bubble", "recomputed"])
@pytest.mark.parametrize("name", FUSED)
def test_chunks_give_the_loss_and_gradients_of_the_tape(name, settings, found):
    assert_same(in_pipeline(FUSED[name], **settings), on_tape(FUSED[name]))
    assert found() == (2 if name in ("two heads", "weighed by another") else 1)


@pytest.mark.parametrize(("name", "settings"), list(zip(FUSED, itertools.cycle(SETTINGS))))
def test_shards_exchange_no_logits(name, settings, found, exchanged, monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_LOGITS", 43)  # 3 rows of one share, and 4 of the other
    assert_same(in_pipeline(FUSED[name], tensor_parallel=2, **settings), on_tape(FUSED[name]))
    assert (max(exchanged) <= WIDTH) == (name not in ("fewer classes", "margin"))


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_logits_that_are_needed_whole_stay_whole(name, found):
    assert_same(in_pipeline(LEFT_ALONE[name], **SETTINGS[0]), on_tape(LEFT_ALONE[name]))
    assert not found()


@pytest.mark.parametrize(
    "settings", [*SETTINGS[:2], {"tensor_parallel": 4}], ids=["whole", "zero_bubble", "shards"]
)
def test_a_scale_and_an_accuracy_leave_a_head_in_chunks(settings, found, exchanged):
    logits = tied({name: distrt.Tensor(one) for name, one in WEIGHTS.items()}, IDS).numpy()
    labels = np.where(IDS % 2, logits.argmax(-1), PADDED)

    def scored(p, ids, y):
        z = tied(p, ids)
        return {"loss": ops.cross_entropy(z, y), "accuracy": (z.argmax(-1) == y).mean()}

    layer, (loss, slopes) = distrt.trace(scored, WEIGHTS), on_tape(plain, labels)
    with distrt.Pipeline(layer, cluster="inprocess", **settings) as pipeline:
        result = pipeline.forward_backward((IDS, labels), scale=0.25)
        assert_same(gradients(layer.parameters()), {n: one / 4 for n, one in slopes.items()})
    accuracy = np.mean(logits.argmax(-1) == labels)
    assert_same((result.loss, result.metrics["accuracy"]), (loss, accuracy), 1e-6)
    assert found() == 1
    assert max(exchanged, default=0) <= WIDTH


@pytest.mark.parametrize("kind", ["argmax", "argmin"])
def test_shards_pick_the_first_of_equal_classes(kind):
    x, head = (
        np.eye(4),
        np.array([[1, 0, 1, 0, 1], [0, 0, 0, 2, 2], [3, 3, 1, 4, 1], [0] * 5], float),
    )
    layer = distrt.trace(lambda p, x: getattr(x @ p["head"], kind)(-1), {"head": head})
    with distrt.Pipeline(layer, cluster="inprocess", tensor_parallel=3), distrt.no_grad():
        assert layer(x).numpy().tolist() == getattr(head, kind)(-1).tolist()


def test_a_cut_anywhere_in_a_head_changes_nothing(found):
    function, expected = FUSED["low rank"], on_tape(FUSED["low rank"])
    count = len(distrt.trace(function, WEIGHTS).program(IDS, PADDED).operations)
    for cut in range(3, count):
        assert_same(in_pipeline(function, cuts=[cut], microbatches=2), expected)


@pytest.mark.parametrize("microbatches", [1, 5])
def test_an_eager_call_has_its_loss_before_the_backward_pass(microbatches, found):
    layer, (loss, expected) = distrt.trace(plain, WEIGHTS), on_tape(plain)
    with distrt.Pipeline(layer, stages=2, microbatches=microbatches, cluster="inprocess"):
        with distrt.no_grad():
            assert_same(layer(IDS, PADDED).item(), loss)
        result = layer(IDS, PADDED)
        assert_same(result.item(), loss)
        result.backward()
        assert_same(gradients(layer.parameters()), expected)
    assert found() == 1


def test_a_bad_label_is_reported_and_leaves_no_gradient(found):
    layer, bad = distrt.trace(plain, WEIGHTS), np.where(PADDED < 0, CLASSES, LABELS)
    with distrt.Pipeline(layer, stages=2, microbatches=2, cluster="inprocess") as pipeline:
        with pytest.raises(IndexRangeError, match="expected labels from 0 to 20"):
            pipeline.forward_backward((IDS, bad))
        loss = pipeline.forward_backward((IDS, PADDED)).loss
        assert_same((loss, gradients(layer.parameters())), on_tape(plain))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_lower_precision_rounds_as_it_does_without_chunks(precision, found, monkeypatch):
    weights = normal(1, table=(515, WIDTH), inner=(WIDTH, WIDTH), bias=(515,))  # which get padded
    weights = {name: one.astype(np.float32) for name, one in weights.items()}
    settings = {"weights": weights, "precision": precision, **SETTINGS[1]}
    monkeypatch.setattr("distrt.api.pipeline.FIRST_LOSS_SCALE", 256.0)
    actual = in_pipeline(FUSED["shifted"], **settings)
    assert found() == 1
    monkeypatch.setattr(find, "LEAST_CLASSES", 1000)
    assert_same(actual, in_pipeline(FUSED["shifted"], **settings), 1e-2)


def test_a_lower_precision_pads_only_the_shares_that_need_it(found, exchanged):
    weights = normal(1, table=(1041, WIDTH), inner=(WIDTH, WIDTH))  # shares of 521 and 520
    weights = {name: one.astype(np.float32) / 2 for name, one in weights.items()}

    def function(p, ids, labels):
        return ops.cross_entropy(hidden(p, ids) @ p["table"].T, labels * 52)

    settings = {"precision": "bfloat16", "tensor_parallel": 2, **SETTINGS[1]}
    actual = in_pipeline(function, LABELS, weights, **settings)
    assert_same(actual, on_tape(function, LABELS, weights), 1e-2)
    assert max(exchanged) <= WIDTH


@pytest.mark.parametrize("form", ["half", "int4"])
def test_a_frozen_head_is_read_as_it_is_stored(form, found):
    head = WEIGHTS["head"].T.astype(np.float32)
    packed = scheme("int4", head.shape)
    stored = [head.astype(BFLOAT16)] if form == "half" else packed.quantise(head)
    widen = Unpack(packed.packing) if form == "int4" else lambda one: one.astype(np.float32)
    frozen = {f"stored{number}": one for number, one in enumerate(stored)}
    trained = {name: WEIGHTS[name].astype(np.float32) for name in ("table", "inner")}

    def function(p, ids, labels):
        matrix = widen(*(p.get(name, distrt.Tensor(one)) for name, one in frozen.items()))
        return shifted(hidden(p, ids) @ matrix.T, labels)

    layer = distrt.trace(function, trained | frozen)
    for name in frozen:
        layer.parameters()[name].stop_gradient = True
    with distrt.Pipeline(layer, cluster="inprocess", **SETTINGS[1]) as pipeline:
        loss = pipeline.forward_backward((IDS, PADDED)).loss
        actual = gradients({name: layer.parameters()[name] for name in trained})
    assert_same((loss, actual), on_tape(function, weights=trained), 1e-5)
    assert found() == 1


def test_onnx_has_its_loss_in_two_steps_and_its_classes_second(found, tmp_path):
    nodes = [
        onnx_models.node("Gather", "table ids", "x"),
        onnx_models.node("MatMul", "x head", "z"),
        onnx_models.node("Transpose", "z", "logits", perm=[0, 2, 1]),
        onnx_models.node("SoftmaxCrossEntropyLoss", "logits labels", "y", ignore_index=-100),
    ]
    stored = {name: WEIGHTS[name] for name in ("table", "head")}
    proto = onnx_models.model(nodes, {"ids": IDS, "labels": PADDED}, stored=stored)
    layer = onnx_models.load(proto, tmp_path)
    with distrt.Pipeline(layer, cluster="inprocess", **SETTINGS[1]) as pipeline:
        actual = pipeline.forward_backward((IDS, PADDED)).loss, gradients(layer.parameters())
    expected = on_tape(lambda p, ids, y: ops.cross_entropy(p["table"][ids] @ p["head"], y))
    assert_same(actual, expected)
    assert found() == 1


def large(classes):
    shapes = {"table": (classes, WIDTH), "inner": (WIDTH, WIDTH), "bias": (classes,)}
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def one_stage(wanted, on_gpu=False, recomputed=False, shards=1):
    """For 1,024 rows of 8,192 classes on each shard."""
    ids = np.zeros((4, 256), np.int64)

    def loss(p, ids, labels):
        return ops.cross_entropy(hidden(p, ids) @ p["table"].T, labels)

    program = distrt.trace(loss, large(8192 * shards)).program(ids, ids)
    spec = CallSpec(program, frozenset(wanted), frozenset({program.outputs[0].name}))
    manager = passes.PassManager(spec, distrt.Config(), (), on_gpu).among(shards, {})
    return manager.stages(1, [0], [recomputed])[0]


@pytest.mark.parametrize("settings", SETTINGS, ids=["whole", "zero_bubble", "recomputed"])
@pytest.mark.parametrize("function", [FUSED["capped"], preferred], ids=["capped", "preferred"])
def test_memory_holds_a_chunk_of_logits_however_many_rows_there_are(function, settings):
    layer, ids = distrt.trace(function, large(8192)), np.zeros((6, 4096), np.int64)
    optimizer = distrt.optim.SGD(layer.parameters(), lr=0.1)
    with distrt.Pipeline(layer, optimizer=optimizer, cluster="inprocess", **settings) as pipeline:
        chunk = 256 * 8192 * 4
        assert chunk < max(pipeline.plan((ids, ids)).peak_bytes) < 8 * chunk


@pytest.mark.parametrize("function", [plain, smoothed, preferred])
def test_shards_that_differ_by_a_class_hold_a_chunk_of_their_own_logits(function):
    layer, ids = distrt.trace(function, large(16385)), np.zeros((6, 4096), np.int64)
    with distrt.Pipeline(layer, cluster="inprocess", tensor_parallel=2, **SETTINGS[0]) as pipeline:
        chunk = 256 * 8192 * 4
        assert chunk < max(pipeline.plan((ids, ids)).peak_bytes) < 8 * chunk


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(("on_gpu", "held"), [(False, 1), (True, 2)], ids=["cpu", "gpu"])
def test_each_chunk_takes_the_room_of_the_one_before(on_gpu, held, shards, monkeypatch):
    monkeypatch.setattr(chunks, "_GPU_LOGITS", 1)
    stage = one_stage({"inner", "table"}, on_gpu, shards=shards)
    assert lay_out(stage, splits_backward=False).scratch_bytes // (256 * 8192 * 4) == held


@pytest.mark.parametrize("shards", [1, 2])
def test_a_split_backward_pass_puts_off_one_chunk(shards):
    code = lay_out(one_stage({"inner", "table"}, shards=shards), splits_backward=True)
    shapes = [one.operands[0].type.shape for one in code.operations[Phase.WEIGHT]]
    assert shapes.count((256, 8192)) == code.slot_bytes // (256 * 8192 * 4) == 1


@pytest.mark.parametrize(("recomputed", "shards"), [(False, 1), (True, 1), (False, 2)])
@pytest.mark.parametrize(
    ("wanted", "products"), [({"inner"}, 2), ({"inner", "table"}, 3)], ids=["frozen", "all"]
)
def test_no_product_is_repeated(wanted, products, recomputed, shards):
    stage = one_stage(wanted, recomputed=recomputed, shards=shards)
    operations = *stage.forward.operations, *stage.backward.operations
    work = sum(
        o.op.flops(*(v.type for v in o.operands)) for o in operations if o.name() == "matmul"
    )
    assert work // (2 * 1024 * WIDTH * 8192) == products
