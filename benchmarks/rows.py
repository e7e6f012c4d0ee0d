"""What the benchmarks of imported models share: taking turns with a peer, and printing a row."""

import json
import statistics
import time

THREADS = 2
_SETTLE_SECONDS = 0.15  # idle threads spin for a while, and would slow the other side's turn


def timed_turns(sides, turns):
    """The seconds and the results of each side's turns. A change in speed meets them all."""
    seconds, results = [[] for _ in sides], [[] for _ in sides]
    for _ in range(turns):
        for run, times, outputs in zip(sides, seconds, results, strict=True):
            time.sleep(_SETTLE_SECONDS)
            start = time.perf_counter()
            outputs.append(run())
            times.append(time.perf_counter() - start)
    return seconds, results


def take_turns(ours, peer, turns, warm_up=1):
    """The median seconds of each, and the results of each."""
    seconds, results = timed_turns((ours, peer), warm_up + turns)
    return [statistics.median(times[warm_up:]) for times in seconds], results


def row(work, against, seconds, target, **more):
    ours, peer = seconds
    return json.dumps(
        {"work": work, "against": against, "ours_s": ours, "peer_s": peer, "target": target} | more
    )


def onnx_runtime(path):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def torch_stepper(optimizer, loss_of):
    def step():
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
