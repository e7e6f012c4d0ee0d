import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = str(Path(__file__).parents[2] / "benchmarks" / "gpu.py")
TINY = "--layers 1 --width 64 --heads 1 --vocabulary 601 --length 16 --batch 2 --steps 1"
RESNET = " --resnet --image 16 --channels 4 --blocks 1 1"


@pytest.fixture
def losses(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(SCRIPT).parent)

    def run(variant, device):
        arguments = [*(TINY + variant).split(), "--only", "distrt", "--device", device]
        monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
        runpy.run_path(SCRIPT, run_name="__main__")
        return json.loads(capsys.readouterr().out)["losses"]

    return run


@pytest.mark.parametrize("variant", ["", " --dropout 0.1 --microbatches 2", " --int4", RESNET])
def test_the_benchmarks_model_learns_as_on_the_cpu(cuda, losses, variant):
    on_gpu = losses(variant, "gpu")
    assert on_gpu[0] > on_gpu[1] > on_gpu[2]
    np.testing.assert_allclose(on_gpu, losses(variant, "cpu"), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_the_benchmarks_llama_generates_as_on_the_cpu(cuda, losses):
    variant = " --generate --heads 4 --length 4 --new-tokens 2"
    np.testing.assert_allclose(losses(variant, "gpu"), losses(variant, "cpu"), rtol=1e-3)
