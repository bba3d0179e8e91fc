"""`oarlock check` tests whether this installation can train."""

import sys

import click


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
def check() -> None:
    """Report versions, devices and transports, and train a tiny model on one rank and on two."""
    from oarlock.testing.self_check import run_check

    sys.exit(not run_check(click.echo))
