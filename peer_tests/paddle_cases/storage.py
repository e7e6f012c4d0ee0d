"""Save one model in each way that Paddle offers, and take two steps of training.

Usage: python -m paddle_cases.storage FOLDER

`before.npz` and `after.npz` have an input and its output. `after.pdparams` and `resume.pdparams`
have the weights after the steps.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1D(3, 4, 3, bias_attr=False), nn.BatchNorm1D(4)
        self.rnn, self.head = nn.LSTM(4, 5), nn.Linear(5, 2)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.rnn(self.norm(self.conv(x)).transpose([0, 2, 1]))[0][:, -1])


def is_weight(variable):
    return variable.persistable and variable.name not in ("feed", "fetch")


def main(folder):
    paddle.seed(0)
    model, spec = Model(), [paddle.static.InputSpec([None, 3, 9], "float32", "x")]
    x, y = paddle.randn([6, 3, 9]), paddle.randn([6, 2])

    def record(name):
        model.eval()
        np.savez(folder / name, in_0=x.numpy(), target=y.numpy(), out_0=model(x).numpy())

    record("before")
    paddle.jit.save(model, str(folder / "together" / "model"), spec)
    if paddle.__version__.startswith("2."):  # as Paddle 1 saved every model
        paddle.enable_static()
        executor = paddle.static.Executor()
        program, _, _ = paddle.static.load_inference_model(str(folder / "together/model"), executor)
        paddle.static.io.save_vars(executor, str(folder / "separate"), program, None, is_weight)
        shutil.copy(folder / "together" / "model.pdmodel", folder / "separate" / "__model__")
        paddle.disable_static()
    else:
        paddle.jit.save(model, str(folder / "separate" / "model"), spec, separate_parameters=True)
    paddle.jit.enable_to_static(False)
    optimizer = paddle.optimizer.Momentum(0.5, 0.9, model.parameters())
    model.train()
    for _ in range(2):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()
    record("after")
    paddle.save(model.state_dict(), str(folder / "after.pdparams"))
    resume = {"model": model.state_dict(), "opt": optimizer.state_dict(), "epoch": 2}
    paddle.save(resume, str(folder / "resume.pdparams"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
