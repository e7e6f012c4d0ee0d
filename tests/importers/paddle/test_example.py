"""The example runs a user's export from the command line."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.paddle_programs import copied
from support.paddle_records import assert_close, recorded

EXAMPLE = Path(__file__).parents[3] / "examples" / "paddle_inference.py"


@pytest.mark.ray
@pytest.mark.usefixtures("private_ray")
def test_a_folder_runs_on_two_actors(tmp_path, monkeypatch, capsys):
    folder, record = copied("legacy/lenet", tmp_path / "export").parent, recorded("lenet")
    given, made = tmp_path / "in.npz", tmp_path / "out.npz"
    np.savez(given, image=record["in_0"])
    command = [EXAMPLE, folder, "--stages", "2", "--inputs", given, "--outputs", made]
    monkeypatch.setattr(sys, "argv", list(map(str, command)))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "2 stages" in capsys.readouterr().out
    (output,) = np.load(made).values()
    assert_close(output, record["out_0"])


def test_a_folder_without_a_model_gets_one_line(tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path, "--shape", "1x3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"error: {tmp_path}: expected a folder with a .json or .pdmodel program\n"
