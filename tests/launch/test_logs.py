"""What the launcher prints, and what it does when its logs cannot be written."""

import pytest

pytestmark = pytest.mark.usefixtures("no_gpus")


def test_nothing_starts_when_the_logs_have_no_room(shell):
    done = shell.job(1, shell.write("print('ran')"), inside=["prlimit", "--fsize=0"])
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        "oarlock: Cannot write logs in log: File too large. Choose another --log_dir.\n"
    )


@pytest.mark.parametrize("exit_code", [0, 7])
def test_a_disk_that_fills_gets_one_line_and_the_job_goes_on(shell, exit_code):
    (folder := shell.folder / "log").mkdir()
    for name in ("default.log", "envlog.0", "workerlog.0", "workerlog.1"):
        (folder / name).symlink_to("/dev/full")
    done = shell.job(2, shell.write(f"print('ran'); exit({exit_code})"))
    assert (done.returncode, done.stderr.count("No space left on device")) == (exit_code, 1)
    assert "Traceback" not in done.stderr
    assert exit_code or done.stdout == "ran\n"


def test_names_and_error_output_reach_the_terminal_escaped(shell):
    script = shell.write("print('\\x1b]0;title\\x07'); exit(3)")
    done = shell.job(1, "--log_dir", "a\x1b[2J\nb", script)
    assert "\x1b" not in done.stderr + shell.read("a\x1b[2J\nb/default.log")
    assert r"\x1b]0;title\x07" in done.stderr
    assert r"a\x1b[2J\nb/workerlog.0" in done.stderr
