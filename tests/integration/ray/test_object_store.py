"""Workers write and load a checkpoint in S3 themselves."""

import pytest
import ray

from distrt.protocol import Load, Read, Save, Write
from support.models import assert_same
from support.orders import orders_to
from support.runs import open_run, train, undisturbed
from support.s3 import s3_server, s3_url  # noqa: F401

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("private_ray")]


def confine(pipeline):
    """Gives a function that lists, for each worker, the hosts that it has tried since."""

    def watch(bootstrap):
        import os
        import sys

        from distrt.workers import files

        def allow_only_loopback(event, arguments):
            address = {"socket.connect": arguments[-1:], "socket.getaddrinfo": [arguments]}
            for host, *_ in (one for one in address.get(event, ()) if isinstance(one, tuple)):
                bootstrap.hosts.add(host)
                if host != "127.0.0.1":
                    raise PermissionError(host)

        assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
        assert "FSSPEC_S3" not in os.environ  # the endpoint and the keys must come from the driver
        bootstrap.hosts = set()
        sys.addaudithook(allow_only_loopback)
        files._SECONDS_TO_REACH = 60  # a busy machine is slow to import the client

    def on_each(function):
        calls = (actor.__ray_call__ for actor in pipeline._session.rpc.cluster._actors)
        return ray.get([one.options(concurrency_group="control").remote(function) for one in calls])

    on_each(watch)
    return lambda: on_each(lambda bootstrap: bootstrap.hosts)


def test_no_tensor_of_a_checkpoint_in_s3_passes_through_the_driver(s3_url):  # noqa: F811
    layer, pipeline = open_run(cluster=None, stages=2)
    with pipeline:
        hosts = confine(pipeline)
        losses = train(pipeline, 2)
        with orders_to(pipeline) as saving:
            pipeline.save(s3_url)
        train(pipeline, 3)
        with orders_to(pipeline) as loading:
            pipeline.restore(s3_url)
            losses += train(pipeline, 4)
        assert (saving[Save], saving[Read]) == ({0, 1}, set())
        assert (loading[Load], loading[Write]) == ({0, 1}, set())
        assert hosts() == [{"127.0.0.1"}] * 2
    assert_same((losses, layer.state_dict()), undisturbed(4, stages=2), 0)
