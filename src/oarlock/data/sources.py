"""This module reads a file's text through the commands that download, decompress and convert it."""

import codecs
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import IO, NamedTuple

from oarlock._native.slots import MAX_LINE
from oarlock.base.errors import DatasetError, MissingDataError, PipeError
from oarlock.base.words import printable_lines
from oarlock.data.settings import DatasetSettings

CHUNK_BYTES = 2**20
_QUOTED_BYTES = 2000
#: A command ends with these statuses if its reader has read enough, as `head` does.
_BROKEN_PIPE = (-signal.SIGPIPE, 128 + signal.SIGPIPE)


class Command(NamedTuple):
    label: str
    words: list[str]


def _shell(script: str, *arguments: str) -> list[str]:
    """Return a shell command with `pipefail`, without which only a pipeline's last command can fail
    it.
    """
    shell = ["bash", "-o", "pipefail"] if shutil.which("bash") else ["sh"]
    return [*shell, "-c", script, shell[0], *arguments]


def _outliving_sigterm(words: list[str]) -> list[str]:
    """Make a command ignore SIGTERM, which Slurm sends to every process.

    A trainer that handles the signal needs its data until it has saved.
    """
    is_handled = callable(signal.getsignal(signal.SIGTERM))
    return ["sh", "-c", 'trap "" TERM; exec "$@"', "sh", *words] if is_handled else words


def _is_set(command: str) -> bool:
    return command.strip() not in ("", "cat")


def _download(name: str, settings: DatasetSettings) -> Command:
    if _is_set(command := settings.download_cmd):
        # As an argument of the script, the name is never read as code. Nor may it be an option.
        operand = f"./{name}" if name.startswith("-") else name
        return Command(f"download_cmd {command!r}", _shell(f'{command.strip()} "$1"', operand))
    if settings.fs_name and name.startswith(("hdfs:", "afs:")):
        cluster = f"fs.default.name={settings.fs_name}", f"hadoop.job.ugi={settings.fs_ugi}"
        words = ["hadoop", "fs", "-D", cluster[0], "-D", cluster[1], "-cat", name]
        return Command("hadoop fs -cat", words)
    hint = " Set download_cmd to fetch remote files." * (":" in name)
    raise MissingDataError(f"There is no file {name!r}.{hint}")


class FileSource:
    """A source gives one file's text. One thread reads it, once, and any other may stop it."""

    def __init__(self, name: str, settings: DatasetSettings) -> None:
        self.name, self._is_local = name, os.path.exists(name)  # noqa: PTH110  it never raises
        self.commands = [] if self._is_local else [_download(name, settings)]
        if name.endswith(".gz"):
            self.commands.append(Command("gzip", ["gzip", "-dc"]))
        self._is_converted = _is_set(command := settings.pipe_command)
        if self._is_converted:
            self.commands.append(Command(f"pipe_command {command!r}", _shell(command)))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_stopped = False

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}" + " of pipe_command's output" * self._is_converted

    def chunks(self) -> Generator[bytes, None, None]:
        """Yield chunks of whole lines.

        The last may end in enough of a line to show that it is too long.
        """
        try:
            with contextlib.ExitStack() as resources:
                stream, logs = self._open(resources)
                chunk = stream.read(CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
                while chunk and not self._is_stopped:
                    chunk += (rest := stream.readline(MAX_LINE + 1))
                    if not rest.endswith(b"\n") and len(rest) <= MAX_LINE:
                        break
                    yield chunk
                    chunk = stream.read(CHUNK_BYTES)
                # A command that dies leaves half a line, which is not the error to report.
                self._check_commands(logs)
                yield chunk
        except OSError as error:
            if isinstance(error, DatasetError):
                raise
            raise DatasetError(f"Cannot read {self.name}: {error}") from None

    def stop(self) -> None:
        self._is_stopped = True
        for process in self._processes:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _open(self, resources: contextlib.ExitStack) -> tuple[IO[bytes], list[IO[bytes]]]:
        """Start the commands, and return the last one's output and each one's stderr."""
        first = Path(self.name if self._is_local else os.devnull)
        stream: IO[bytes] = resources.enter_context(first.open("rb"))
        logs: list[IO[bytes]] = []
        for command in self.commands:
            logs.append(resources.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
            # In a group of its own, it can be stopped together with its children.
            with stream:
                process = subprocess.Popen(
                    _outliving_sigterm(command.words),
                    stdin=stream,
                    stdout=subprocess.PIPE,
                    stderr=logs[-1],
                    process_group=0,
                )
            self._processes.append(resources.enter_context(process))
            resources.callback(self.stop)
            assert process.stdout is not None
            stream = process.stdout
        if self._is_stopped:  # before it had these to stop
            self.stop()
        return stream, logs

    def _check_commands(self, logs: list[IO[bytes]]) -> None:
        for command, process, log in zip(self.commands, self._processes, logs, strict=True):
            status = process.wait()
            log.seek(max(log.seek(0, os.SEEK_END) - _QUOTED_BYTES, 0))
            stderr = log.read().decode(errors="replace").strip()
            if status and status not in _BROKEN_PIPE:
                how = f"exit status {status}" if status > 0 else f"signal {-status}"
                said = f"Its stderr ends:\n{stderr}" if stderr else "It wrote nothing to stderr."
                raise PipeError(f"{command.label} failed on {self.name}, with {how}. {said}")
            if stderr:
                print(printable_lines(stderr), file=sys.stderr)
