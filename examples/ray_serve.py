"""Answer requests with Ray Serve, from a model that is cut into two stages.

python examples/ray_serve.py
"""

import numpy as np
from ray import serve

import distrt
from distrt import ops


def make_layer():
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8))
    return distrt.trace(lambda p, x: ops.tanh(x @ p["a"]) @ p["b"], {"a": a, "b": b}).eval()


# A bundle for each stage. The replica lives in the first, and lends it to a worker.
@serve.deployment(placement_group_bundles=[{"CPU": 1}] * 2, ray_actor_options={"num_cpus": 1})
class Model:
    def __init__(self, **settings):
        self.layer = make_layer()
        self.pipeline = distrt.Pipeline(self.layer, **settings)

    def predict(self, x):
        with distrt.no_grad():
            return self.layer(x).numpy()

    def __del__(self):  # which Serve calls when it stops a replica
        self.pipeline.close()


if __name__ == "__main__":
    serve.start(proxy_location="Disabled")  # this example calls through a handle, not over HTTP
    model = serve.run(Model.bind(stages=2))
    print(model.predict.remote(np.ones((1, 8))).result())
    serve.shutdown()
