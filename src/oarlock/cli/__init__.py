"""This package is the `oarlock` command, with a module for each subcommand."""

import click

import oarlock
from oarlock.cli.check import check
from oarlock.cli.checkpoint import checkpoint
from oarlock.cli.cluster import cluster
from oarlock.cli.plan import plan
from oarlock.cli.run import run
from oarlock.cli.status import status


@click.group(
    commands=[run, status, plan, cluster, checkpoint, check],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(oarlock.__version__, prog_name="oarlock")
def main() -> None:
    """Train a PyTorch model on many devices."""
