"""`distrt submit`: run a script on a cluster, as if it ran here."""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from distrt import jobs
from distrt.config import parse_yaml
from distrt.errors import ArgumentError
from distrt.jobs.job import Follower

_INTERRUPTED = 128 + signal.SIGINT


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--address", metavar="URL", help="The head's dashboard, as in http://head:8265.")
@click.option("--working-dir", metavar="FOLDER", help="What to ship. Default: the script's folder.")
@click.option("--runtime-env", metavar="YAML", help="Ray's runtime_env: a file, or the text.")
@click.option("--no-wait", is_flag=True, help="Print the job's id, and leave it running.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def submit(
    address: str | None,
    working_dir: str | None,
    runtime_env: str | None,
    no_wait: bool,
    script: str,
    arguments: Sequence[str],
) -> None:
    """Run SCRIPT on a Ray cluster, follow its log, and exit as it does.

    All that follows SCRIPT is the script's. Ctrl-C stops the job, which saves its checkpoint.
    """
    environment = _read(runtime_env) if runtime_env else None
    job = jobs.submit(
        script, *arguments, address=address, working_dir=working_dir, runtime_env=environment
    )
    if no_wait:
        click.echo(job.id)
        return
    follower = Follower(job, functools.partial(click.echo, nl=False))
    try:
        click.echo(f"Submitted {job.id}. Ctrl-C stops it.", err=True)
        follower.follow()
        code = job._exit_code()
    except KeyboardInterrupt:
        _stop(job, follower)
        code = _INTERRUPTED
    click.echo(f"{job.id}: {job.status()}", err=True)
    raise SystemExit(code)


def _stop(job: jobs.Job, follower: Follower) -> None:
    try:
        click.echo(f"Stopping {job.id}, which may save first. Ctrl-C again leaves it.", err=True)
        job.stop()
        follower.follow()
    except KeyboardInterrupt:
        command = f"ray job stop --address {job._server.address} {job.id}"
        click.echo(f"{job.id} may not have ended yet. `{command}` waits for that.", err=True)
        raise SystemExit(_INTERRUPTED) from None


def _read(text: str) -> Any:
    environment = parse_yaml(Path(text).read_bytes() if os.path.isfile(text) else text)
    if not isinstance(environment, dict):
        raise ArgumentError(f"expected --runtime-env to be a YAML mapping or its file, got {text}")
    return environment
