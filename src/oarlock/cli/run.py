"""The flags of `oarlock run`: Paddle's, each with its variable. A flag wins over its variable."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from oarlock.base.errors import ArgumentError
from oarlock.launch import run as launcher
from oarlock.launch.layout import Layout
from oarlock.launch.rank_mapping import devices_in

_ONE_HOST = "oarlock run starts ranks on one host. For several, start the script with torchrun."
_NO_RESTARTS = "oarlock run does not restart a failed job."
_COLLECTIVE_ONLY = "oarlock run starts collective jobs only."
_NO_TUNER = "oarlock has no tuner that reads this."

# Flag, variable, the values that ask for what happens anyway, and the reason to refuse any other.
_LIMITED: tuple[tuple[str, str | None, tuple[str, ...], str], ...] = (
    ("nnodes", "PADDLE_NNODES", ("1", "1:1"), _ONE_HOST),
    ("rank", "PADDLE_RANK", ("-1", "0"), _ONE_HOST),
    ("ips", "PADDLE_IPS", ("127.0.0.1", "localhost"), _ONE_HOST),
    ("max_restart", "PADDLE_MAX_RESTART", ("0",), _NO_RESTARTS),
    ("elastic_level", "PADDLE_ELASTIC_LEVEL", ("-1",), _NO_RESTARTS),
    ("run_mode", "PADDLE_RUN_MODE", ("collective",), _COLLECTIVE_ONLY),
    ("server_num", "PADDLE_SERVER_NUM", (), _COLLECTIVE_ONLY),
    ("trainer_num", "PADDLE_TRAINER_NUM", (), _COLLECTIVE_ONLY),
    ("servers", "PADDLE_SERVERS_ENDPOINTS", (), _COLLECTIVE_ONLY),
    ("trainers", "PADDLE_TRAINERS_ENDPOINTS", (), _COLLECTIVE_ONLY),
    ("auto_parallel_config", "PADDLE_AUTO_PARALLEL_CONFIG", (), _NO_TUNER),
    ("auto_tuner_json", None, (), _NO_TUNER),
    ("auto_cluster_config", None, ("0", "false"), _NO_TUNER),
    ("xpus", None, (), "PyTorch does not support Kunlun devices."),
    ("npus", None, (), "Only GPUs can be assigned to ranks."),
    ("legacy", None, ("0", "false"), "There is only one launcher."),
    ("enable_gpu_log", None, ("0", "false"), "Run `nvidia-smi dmon` beside the job instead."),
)
# These concern the meeting of several hosts, or servers, and cannot change a job on one host.
_INERT = ("master", "host", "start_port", "sort_ip", "elastic_timeout", "gloo_port", "with_gloo")


def _paddle_only_flags(command: Callable[..., None]) -> Callable[..., None]:
    def refuser(allowed: tuple[str, ...], reason: str) -> Callable[[Any, Any, str | None], None]:
        def check(_context: Any, _option: Any, value: str | None) -> None:
            if value and value.lower() not in allowed:
                raise click.BadParameter(f"{value!r}. {reason}")

        return check

    unlisted: dict[str, Any] = {"hidden": True, "expose_value": False, "show_envvar": True}
    for name, variable, allowed, reason in _LIMITED:
        callback = refuser(allowed, reason)
        command = click.option(f"--{name}", envvar=variable, callback=callback, **unlisted)(command)
    for name in _INERT:
        command = click.option(f"--{name}", **unlisted)(command)
    return command


def _file_name(_context: Any, _option: Any, value: str) -> str:
    if not value or Path(value).name != value:
        raise click.BadParameter(f"{value!r} names a log file, so it cannot be a path.")
    return value


@click.command(
    context_settings={
        "allow_interspersed_args": False,  # all that follows the script is the script's
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "token_normalize_func": lambda name: name.replace("-", "_"),  # torchrun's spelling
    }
)
@click.option(
    "--nproc_per_node",
    type=int,
    envvar="PADDLE_NPROC_PER_NODE",
    help="How many ranks to start.  [default: one for each GPU, or 1]",
)
@click.option(
    "--devices",
    "--gpus",
    envvar="PADDLE_DEVICES",
    help="The GPUs to use, such as 0,1.  [default: all]",
)
@click.option(
    "--rank_mapping",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="PADDLE_RANK_MAPPING_PATH",
    help="A file that gives each rank its device, in place of --devices.",
)
@click.option(
    "--log_dir",
    type=click.Path(file_okay=False, path_type=Path),
    default="log",
    envvar="PADDLE_LOG_DIR",
    help="Where each rank's output goes, as workerlog.N.",
)
@click.option(
    "--log_overwrite",
    type=bool,
    default=False,
    envvar="PADDLE_LOG_OVERWRITE",
    help="With true, start the logs afresh instead of appending.",
)
@click.option(
    "--log_level",
    type=click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], case_sensitive=False),
    default="INFO",
    envvar="PADDLE_LOG_LEVEL",
    help="How much the launcher itself says.",
)
@click.option(
    "--job_id",
    default="default",
    envvar="PADDLE_JOB_ID",
    callback=_file_name,
    help="Names the launcher's own log.",
)
@click.option("-m", "--module", is_flag=True, help="Run SCRIPT as python -m would.")
@_paddle_only_flags
@click.argument("script")
@click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
def run(
    nproc_per_node: int | None,
    devices: str | None,
    rank_mapping: Path | None,
    log_dir: Path,
    log_overwrite: bool,
    log_level: str,
    job_id: str,
    module: bool,
    script: str,
    script_args: tuple[str, ...],
) -> NoReturn:
    """Run SCRIPT on several ranks of this host.

    A .py file runs under this Python; anything else is executed directly. If a rank fails, the
    others are stopped, and its traceback and exit code are the job's.
    """
    try:
        command = [*_program(script, module), *script_args]
        logs = launcher.Logs(log_dir, job_id, log_level, log_overwrite)
        sys.exit(launcher.run(command, _layout(nproc_per_node, devices, rank_mapping), logs))
    except ArgumentError as error:
        raise click.UsageError(str(error)) from None


def _layout(size: int | None, devices: str | None, rank_mapping: Path | None) -> Layout:
    if rank_mapping is None:
        return Layout.choose(size, devices)
    if devices is not None:
        raise ArgumentError("Give either --devices or --rank_mapping.")
    return Layout.mapped(devices_in(rank_mapping), size)


def _program(script: str, module: bool) -> list[str]:
    if module:
        return [sys.executable, "-u", "-m", script]
    if script.endswith(".py"):
        if not Path(script).is_file():
            raise ArgumentError(f"There is no script at {script!r}.")
        return [sys.executable, "-u", script]
    if not (found := shutil.which(script) or shutil.which(str(Path(script).absolute()))):
        raise ArgumentError(f"{script!r} is neither a .py file nor an executable program.")
    return [found]


def launch() -> None:
    """Does what `oarlock run` does, with the arguments in `sys.argv`, and exits."""
    run.main(sys.argv[1:])
