import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from oarlock.base import secret
from oarlock.base.secret import secret_for


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_all_who_make_the_key_file_at_once_get_the_same(cache):
    with ThreadPoolExecutor(8) as pool:
        (found,) = set(pool.map(secret_for, [True, False] * 4))
    (file,) = cache.iterdir()
    assert (file.read_bytes().strip(), file.stat().st_mode & 0o777) == (found, 0o600)
    assert len(found) == 64


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_key_file_that_is_open_to_others_is_refused(cache, mode):
    secret_for(is_one_host=False)
    next(cache.iterdir()).chmod(mode)
    with pytest.raises(ValueError, match="Others may know"):
        secret_for(is_one_host=False)


def test_without_a_home_to_write_one_host_needs_nothing_and_several_are_told_what_to_set(
    cache, monkeypatch, tmp_path
):
    cache.touch()  # root could write in a read-only folder
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert secret_for(is_one_host=True) == secret_for(is_one_host=True)
    assert (tmp_path / f"oarlock.{os.getuid()}.key").stat().st_mode & 0o777 == 0o600
    with pytest.raises(ValueError, match=r"Cannot make a key file .* in OARLOCK_SECRET or"):
        secret_for(is_one_host=False)


@pytest.mark.parametrize("saved", ["sésame", "sésame\n", "\ufeffsésame\r\n"])
def test_a_secret_is_the_same_however_its_file_was_saved(monkeypatch, tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved.encode())
    monkeypatch.setenv("OARLOCK_SECRET_FILE", str(tmp_path / "secret"))
    assert secret_for(is_one_host=False) == "sésame".encode()


@pytest.mark.parametrize(
    ("file", "words"),
    [("/dev/null", "is empty"), ("/dev/zero", "more than 65536"), ("/", "Is a directory")],
)
def test_a_file_that_holds_no_secret_is_refused(monkeypatch, file, words):
    monkeypatch.setenv("OARLOCK_SECRET_FILE", file)
    with pytest.raises(ValueError, match=words):
        secret_for(is_one_host=True)


def test_a_signature_holds_for_its_key_purpose_and_content_alone():
    message = secret.signed(b"key", "order", b"run")
    assert secret.verified(b"key", "order", message) == b"run"
    assert secret.verified(b"yek", "order", message) is None
    assert secret.verified(b"key", "word", message) is None
    for other in (b"end" + message[3:], message[:-1], b"run", b""):
        assert secret.verified(b"key", "order", other) is None
