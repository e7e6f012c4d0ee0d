"""`distrt doctor`: the nodes, devices and links that a pipeline would have, and what to mend."""

import click


@click.command()
@click.option(
    "--address",
    help="A cluster's host:port, or 'local' for a private one. "
    "By default RAY_ADDRESS, or else the one that `ray start` started here.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=30,
    show_default=True,
    help="Seconds to wait for the head, and for the nodes.",
)
@click.option(
    "--trials",
    type=click.IntRange(0),
    default=64,
    show_default=True,
    help="The most sets of workers to start, to time their links.",
)
def doctor(address: str | None, timeout: float, trials: int) -> None:
    """List the nodes, versions, devices and links, and say what to mend.

    Exits with 1 if something would stop a pipeline. Having no cluster or no GPU is no fault.
    """
    from distrt.doctor.checkup import checkup  # which imports Ray
    from distrt.doctor.findings import Finding, grouped

    found: list[Finding] = []
    for item in checkup(address, timeout, trials):
        if isinstance(item, Finding):
            found.append(item)
        else:
            click.echo(item)
    for title, is_fault in (("To mend", True), ("Worth knowing", False)):
        if lines := [*grouped((one.place, one.text) for one in found if one.is_fault == is_fault)]:
            click.echo("\n  ".join([title, *lines]))
    if any(one.is_fault for one in found):
        raise SystemExit(1)
    click.echo("Nothing needs mending.")
