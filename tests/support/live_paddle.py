"""Run Paddle in processes of its own: its versions cannot share one, nor can it with torch."""

import os
import subprocess
import sys
from pathlib import Path

PEER_TESTS = Path(__file__).parents[2] / "peer_tests"
OLD_PADDLE = "paddlepaddle==2.6.2 astor decorator"  # the last that saves `.pdmodel` by default


def installed(requirements, cache):
    """A folder with these packages and none of their dependencies, which is kept between runs."""
    packages = requirements.split()
    folder = cache.mkdir(packages[0].replace("==", "-"))
    if len(list(folder.glob("*.dist-info"))) < len(packages):
        command = ["pip", "install", "--quiet", "--no-deps", "--target", folder, *packages]
        subprocess.run([sys.executable, "-m", *command], check=True)
    return folder


def run_paddle(module, *arguments, version=None):
    """What `paddle_cases.<module>` prints. `version` is a folder with another Paddle."""
    path = os.pathsep.join(map(str, filter(None, [version, PEER_TESTS])))
    done = subprocess.run(
        [sys.executable, "-m", f"paddle_cases.{module}", *arguments],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
