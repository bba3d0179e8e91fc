"""Compiled libraries are cached on disk, and a cache in any state does no harm."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock.graph.fusion import library
from oarlock.graph.fusion.library import NoKernelsError, library_of


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Returns a function that counts how often the compiler has been asked for a library."""
    log, script = tmp_path / "log", tmp_path / "logging compiler"
    script.write_text(f'echo "$@" >> {log}; exec {shlex.join(library.compiler())} "$@"')
    monkeypatch.setenv("CC", shlex.join(["sh", str(script)]))
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: log.read_text().count(" -o ")


def answer(number=42):
    """Load the library as a new process would."""
    library._library.cache_clear()
    return library_of(f"int answer(void) {{ return {number}; }}").answer()


def test_a_library_is_compiled_once_for_each_source_and_compiler(compilations, monkeypatch):
    assert [answer(), answer(), answer(7), answer(), compilations()] == [42, 42, 7, 42, 2]
    monkeypatch.setenv("CC", shlex.join([*library.compiler(), "-g"]))
    assert [answer(), compilations()] == [42, 3]


def test_the_cache_is_private(compilations, tmp_path):
    answer()
    (file,) = (tmp_path / "cache/kernels").iterdir()
    assert [each.stat().st_mode & 0o777 for each in (file.parent, file)] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(file.read_bytes()[:1000]),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes().replace(b"answer", b"answes")),
        lambda file: file.chmod(0o666),
    ],
)
def test_a_file_that_cannot_be_trusted_is_replaced(compilations, tmp_path, damage):
    answer()
    damage(*(tmp_path / "cache/kernels").iterdir())
    assert [answer(), answer(), compilations()] == [42, 42, 2]


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path):
    (tmp_path / "cache").write_text("This file is in the folder's place.")
    assert [answer(), answer(), compilations()] == [42, 42, 2]


def test_many_may_compile_at_once(compilations, tmp_path):
    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(answer, [42] * 6)] == [42] * 6
    before = compilations()
    assert [answer(), compilations()] == [42, before]
    assert len([*(tmp_path / "cache/kernels").iterdir()]) == 1


def test_the_oldest_libraries_are_dropped_and_nothing_else(compilations, tmp_path, monkeypatch):
    (folder := tmp_path / "cache/kernels").mkdir(parents=True)
    (folder / "mine.cu").touch()
    monkeypatch.setattr(library, "_MOST_CACHED", 2)
    assert [*map(answer, [1, 2, 3, 3, 2]), compilations()] == [1, 2, 3, 3, 2, 3]
    (folder / "mine.cu").unlink()
    assert len([*folder.iterdir()]) == 2


@pytest.mark.parametrize(
    ("command", "words"),
    [("", "no C compiler"), ("absent", "absent"), ("/bin/false", "has failed")],
)
def test_the_reason_for_having_no_library_is_given(monkeypatch, command, words):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CC", command)
    with pytest.raises(NoKernelsError, match=words):
        answer()
