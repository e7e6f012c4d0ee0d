"""moto's S3 server on loopback. Import both fixtures into the test module that uses `s3_url`."""

import json
import os
import secrets

import fsspec
import pytest


def keep_from_aws(patch):
    """A client finds no account of the user's, and asks no metadata service for one."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_CONFIG_FILE", os.devnull)
    patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    patch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """A folder in a new bucket. `s3://` leads to the server, here and in child processes."""
    keep_from_aws(monkeypatch)
    options = {"endpoint_url": s3_server, "key": "testing", "secret": "testing"}
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    monkeypatch.setenv("FSSPEC_S3", json.dumps(options))
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    fsspec.filesystem("s3").mkdir(bucket := f"bucket-{secrets.token_hex(4)}")
    return f"s3://{bucket}/run"
