"""What is freed when, and what a copy shares."""

import copy
import gc
import pickle
import threading
import tracemalloc

import numpy as np
import psutil
from threadpoolctl import threadpool_info, threadpool_limits

import distrt
from distrt import tensor_files
from support.models import assert_same, gradients, mlp

MODEL_BYTES = 2 * 512 * 512 * 8


def test_closing_keeps_no_copy_on_the_heap_and_dropping_none_anywhere():
    def copies():
        for thread in set(threading.enumerate()) - threads:
            thread.join(20)
        return round(tracemalloc.get_traced_memory()[0] / MODEL_BYTES)

    def used():
        weights = {name: np.ones((512, 512)) for name in "ab"}
        layer = distrt.trace(lambda p, x: x @ p["a"] @ p["b"], weights)
        with distrt.Pipeline(layer, cluster="inprocess", stages=2, max_failures=1) as pipeline:
            layer(np.ones((2, 512)))
        return layer, pipeline

    used()[0](np.ones((2, 512))).sum().backward()  # which loads the kernels
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    gc.disable()
    tracemalloc.start()
    try:
        layer, pipeline = used()
        assert copies() == 0
        layer(np.ones((2, 512))).sum().backward()
        del layer, pipeline
        assert copies() == 0
        assert set(threading.enumerate()) <= threads
        assert psutil.Process().num_fds() <= descriptors
    finally:
        tracemalloc.stop()
        gc.enable()


def test_pipelines_that_close_out_of_order_leave_blas_as_it_was():
    def threads():
        return [pool["num_threads"] for pool in threadpool_info()]

    mlp().check()
    gc.collect()  # pipelines that were never closed
    with threadpool_limits(2):
        before = threads()
        for pipeline in [mlp().pipeline(threads=1), mlp().pipeline(threads=1)]:
            assert set(threads()) == {1}
            pipeline.close()
        assert threads() == before


def test_a_deep_copy_has_todays_weights_and_goes_its_own_way():
    case = mlp()
    layer = case.layer().eval()
    layer.parameters()["fc0.w"].stop_gradient = True
    optimizer = distrt.optim.SGD(layer.parameters(), 0.1)
    with case.pipeline(layer, optimizer=optimizer, stages=2) as pipeline:
        pipeline.train_step(case.inputs, case.targets)
        twin, tensors = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer.parameters()))
        weights, output = layer.state_dict(), layer(*case.inputs).numpy()
        pipeline.train_step(case.inputs, case.targets)
    assert_same({name: tensor.numpy() for name, tensor in tensors.items()}, weights, 0)
    assert_same((twin.state_dict(), twin(*case.inputs).numpy()), (weights, output))
    assert (twin.training, twin.parameters()["fc0.w"].stop_gradient) == (False, True)


def test_weights_arrive_whole_however_they_are_cut_up(monkeypatch):
    monkeypatch.setattr(tensor_files, "PIECE_BYTES", 56)
    case = mlp()
    layer = case.layer()
    with case.pipeline(layer, stages=2, replicas=2) as pipeline:
        pipeline.forward_backward(case.inputs, case.targets)
    assert_same(layer.state_dict(), case.weights, 0)
    assert_same(gradients(layer.parameters()), case.reference()[1])


def test_a_broadcast_weight_does_not_follow_its_source():
    source = np.ones(())
    layer = distrt.trace(lambda p, x: x * p["a"], {"a": np.broadcast_to(source, (3,))})
    source += 1
    assert layer.state_dict()["a"].tolist() == [1, 1, 1]
