"""Whole Paddle scripts give the same losses and weights with the line as without."""

import os
import re
import signal
from pathlib import Path

import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

from peer_tests.scripts.paddle_recipes import (
    Points,
    assert_runs_unchanged,
    assert_same,
    classify,
    data,
    state_of,
)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_dygraph_recipe_runs_unchanged(num_workers):
    seen = assert_runs_unchanged(
        lambda layer, line: classify(layer, line, Points(29), epochs=3, num_workers=num_workers)
    )
    assert seen[-2] < seen[0]


def test_a_resnet_trains_as_in_paddle():
    def resnet():
        return paddle.vision.models.resnet18(num_classes=3).to(dtype="float64")

    images = Points(14, (3, 32, 32), "float64")
    assert_runs_unchanged(
        lambda layer, line: classify(layer, line, images, rate=0.01),
        resnet,
        [InputSpec([None, 3, 32, 32], "float64")],
        tolerance=1e-6,
        cuts=["layer3"],
    )


def test_a_transformer_trains_on_micro_batches_of_changing_length():
    class Tagger(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(20, 8, padding_idx=0)
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0), 2)

        def forward(self, ids, mask=None):
            hidden = self.encoder(self.words(ids), mask)
            return paddle.matmul(hidden, self.words.weight, transpose_y=True)

    def script(layer, line):
        model, losses = line(layer), []
        optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters(), epsilon=1e-4)
        for length in (17, 20, 23, 19, 22, 18):
            ids = (data(4, length, seed=length).abs() * 7).astype("int64") % 20
            logits = model(ids, mask=(ids != 0)[:, None, None, :])
            losses.append(nn.functional.cross_entropy(logits, ids))
            losses[-1].backward()
            optimizer.step()
            optimizer.clear_grad()
        return losses

    assert_runs_unchanged(script, Tagger, [InputSpec([None, None], "int64")], microbatches=2)


def test_model_fit_evaluates_and_saves(tmp_path):
    def script(layer, line):
        model = paddle.Model(line(layer), [InputSpec([None, 6], "float32", "x")])
        optimizer = paddle.optimizer.Adam(0.05, parameters=model.parameters())
        model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        model.fit(Points(29), Points(11), batch_size=8, epochs=2, verbose=0, save_dir=str(tmp_path))
        scores = model.evaluate(Points(11), batch_size=8, verbose=0)
        model.save(str(tmp_path / "exported"), training=False)
        exported = paddle.jit.load(str(tmp_path / "exported"))(data(5, 6))
        return (
            scores,
            paddle.load(str(tmp_path / "final.pdparams")),
            exported,
            model.network(data(5, 6)),
        )

    assert_runs_unchanged(script)


def test_on_ray_workers_load_no_paddle_and_may_be_killed(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    mapped, pids = [], []

    def each_step(model):
        if hasattr(model, "pipeline"):
            pids.append([worker.pid for worker in model.pipeline.workers])
            mapped.extend(Path(f"/proc/{pid}/maps").read_text() for pid in pids[-1])
            if len(pids) == 3:
                os.kill(pids[-1][1], signal.SIGKILL)

    def script(layer, line):
        return classify(layer, line, Points(29), each_step=each_step, num_workers=2)

    assert_runs_unchanged(script, cluster="local")
    assert os.getpid() not in pids[0]
    assert pids[-1][1] != pids[0][1]
    assert "libpaddle" in Path("/proc/self/maps").read_text()
    assert not any("libpaddle" in one for one in mapped)


def test_the_manuals_code_runs(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.chdir(tmp_path)
    page, scope = (Path(__file__).parents[2] / "docs/paddle-scripts.md").read_text(), {}
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), scope)
    assert scope["accuracy"].accumulate() > 0.8
    assert_same(state_of(scope["net"]), scope["layer"].state_dict())
