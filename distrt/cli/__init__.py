"""The command line. Each command has a file of its own."""

import logging
from typing import Any

import click

from distrt.cli import doctor, inspect, plan, run, submit
from distrt.errors import DistrtError, ImporterError

_COMMANDS = [doctor.doctor, inspect.inspect, plan.plan, run.run, submit.submit]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ImporterError:
            raise  # a report of it needs the traceback
        except (DistrtError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, commands=_COMMANDS)
@click.version_option(package_name="distrt")
def main() -> None:
    """Run a Paddle, ONNX or .pt2 MODEL as a pipeline, or submit a script to a cluster."""
    logging.basicConfig(format="%(message)s")
