"""Run a saved model with Paddle's own inference engine.

Usage: python -m paddle_cases.replay PROGRAM RECORD

This adds `out_<i>` to the .npz file RECORD, which has the inputs `in_<i>`.
"""

import sys
from pathlib import Path

import numpy as np
from paddle import inference


def main(program, path):
    record = dict(np.load(path))
    config = inference.Config(program, str(Path(program).with_suffix(".pdiparams")))
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    predictor = inference.create_predictor(config)
    for place, name in enumerate(predictor.get_input_names()):
        predictor.get_input_handle(name).copy_from_cpu(record[f"in_{place}"])
    predictor.run()
    for place, name in enumerate(predictor.get_output_names()):
        record[f"out_{place}"] = predictor.get_output_handle(name).copy_to_cpu()
    np.savez(path, **record)


if __name__ == "__main__":
    main(*sys.argv[1:])
