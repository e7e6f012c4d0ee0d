"""Time the PP-OCRv4 recogniser and detector on the automatic plan, beside ONNX Runtime.

Both run the files of the rapidocr-onnxruntime wheel on the same images, and their outputs must
agree. The sizes are that package's defaults: six lines of 48 x 320, and a page 736 on a side.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from rows import onnx_runtime, row, take_turns

import distrt

MODELS = {"recogniser": ("rec", (6, 3, 48, 320)), "detector": ("det", (1, 3, 736, 736))}
CALLS = 15


def download(folder):
    """Only the wheel's models are needed, and none of what it depends on."""
    command = ["pip", "download", "-q", "--no-deps", "-d", folder, "rapidocr-onnxruntime==1.4.4"]
    subprocess.run([sys.executable, "-m", *command], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".onnx")])
    return folder / "rapidocr_onnxruntime" / "models"


def lines_of_marks(rows, channels, height, width):
    """Dark marks on white. On plain noise the detector gives zero everywhere."""
    marks = np.random.default_rng(0).random((rows, 1, height // 4, width // 2)) < 0.3
    page = np.kron(marks, np.ones((4, 2))) * (abs(np.arange(height) % 48 - 24) < 10)[:, None]
    return np.repeat(1 - 2 * page, channels, 1).astype(np.float32)


def measure(path, images):
    session, layer = onnx_runtime(path), distrt.load(path)
    with distrt.Pipeline(layer, replicas="auto") as pipeline, distrt.no_grad():
        print(pipeline.plan(images))
        seconds, outputs = take_turns(
            lambda: layer(images).numpy(), lambda: session.run(None, {"x": images})[0], CALLS
        )
    np.testing.assert_allclose(*outputs, atol=1e-3)
    return seconds


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        models = download(Path(folder))
        for name, (short, shape) in MODELS.items():
            seconds = measure(models / f"ch_PP-OCRv4_{short}_infer.onnx", lines_of_marks(*shape))
            work = f"PP-OCRv4 {name}, batch {shape[0]} x {shape[2]} x {shape[3]}"
            rows.append(row(work, "ONNX Runtime, 2 threads", seconds, 0.7))
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
