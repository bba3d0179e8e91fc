"""Who may call. The worker is this process, and its visitors are raw sockets."""

import contextlib
import socket
import struct

import pytest

from oarlock.distributed import rpc
from oarlock.rpc.packing import packed
from oarlock.rpc.secret import secret_for
from oarlock.rpc.wire import Wire


@pytest.fixture
def visit(monkeypatch):
    monkeypatch.setenv("OARLOCK_SECRET", "open sesame")
    rpc.init_rpc("alone")
    worker = rpc.get_current_worker_info()
    with contextlib.ExitStack() as sockets:
        yield lambda: sockets.enter_context(socket.create_connection((worker.ip, worker.port), 30))
    rpc.shutdown()


def read_to_the_end(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


def test_q18_nothing_is_run_without_the_secret(visit, tmp_path):
    call = packed(((tmp_path / "ran").touch, (), {}))
    with pytest.raises(ConnectionError, match="another secret"):
        Wire(visit()).greeted(b"a guess", is_server=False)
    Wire(ungreeted := visit()).send(call)
    read_to_the_end(ungreeted)
    assert not (tmp_path / "ran").exists()
    (link := Wire(visit()).greeted(b"open sesame", is_server=False)).send(call)
    link.receive()
    assert (tmp_path / "ran").exists()


def test_garbage_and_silence_delay_nobody(visit):
    for number in range(300):
        visit().sendall(b"GET / HTTP/1.1\r\n" * (number % 5))
    assert rpc.rpc_sync("alone", abs, [-1], timeout=8) == 1  # less than a greeting may take


def test_a_huge_length_is_refused_before_its_payload(visit):
    link = Wire(visit()).greeted(b"open sesame", is_server=False)
    link.socket.sendall(struct.pack("<QQ", 1, 2**31 + 1))
    with pytest.raises(ConnectionError):
        link.receive()


def test_without_a_secret_only_loopback_is_served(monkeypatch):
    monkeypatch.setenv("PADDLE_WORKER_ENDPOINT", "0.0.0.0:6170")
    with pytest.raises(ValueError, match="beyond loopback it needs a secret"):
        rpc.init_rpc("exposed")


def test_the_users_key_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path))
    assert secret_for(is_loopback_only=True) == secret_for(is_loopback_only=True)
    (key,) = tmp_path.iterdir()
    assert key.stat().st_mode & 0o777 == 0o600
    key.chmod(0o644)
    with pytest.raises(ValueError, match="Others may know"):
        secret_for(is_loopback_only=True)


@pytest.mark.parametrize("saved", ["sésame", "sésame\n", "\ufeffsésame\r\n"])
def test_a_secret_is_the_same_however_its_file_was_saved(monkeypatch, tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved.encode())
    monkeypatch.setenv("OARLOCK_SECRET_FILE", str(tmp_path / "secret"))
    assert secret_for(is_loopback_only=False) == "sésame".encode()
