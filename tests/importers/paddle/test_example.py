"""The example runs a user's export from the command line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.paddle_programs import copied
from support.paddle_records import assert_close, recorded

EXAMPLE = Path(__file__).parents[3] / "examples" / "paddle_inference.py"


def run(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)


@pytest.mark.ray
def test_a_folder_runs_on_two_actors(tmp_path):
    folder, record = copied("legacy/lenet", tmp_path / "export").parent, recorded("lenet")
    given, made = tmp_path / "in.npz", tmp_path / "out.npz"
    np.savez(given, image=record["in_0"])
    done = run(folder, "--stages", "2", "--inputs", given, "--outputs", made)
    assert done.returncode == 0, done.stderr
    assert "2 stages" in done.stdout
    (output,) = np.load(made).values()
    assert_close(output, record["out_0"])


def test_a_folder_without_a_model_gets_one_line(tmp_path):
    done = run(tmp_path, "--shape", "1x3")
    assert done.returncode == 1
    assert done.stderr == f"error: {tmp_path}: expected a folder with a .json or .pdmodel program\n"
