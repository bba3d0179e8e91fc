"""Who may call. The worker is this process, and its visitors are raw sockets."""

import contextlib
import socket
import struct
from unittest import mock

import pytest

from oarlock.distributed import rpc
from oarlock.rpc.packing import packed
from oarlock.rpc.server import Server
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


def test_between_hosts_a_message_that_was_changed_or_repeated_is_not_run(tmp_path):
    """Two addresses of loopback stand for two hosts."""
    server = Server(listener := socket.create_server(("127.0.0.1", 0)), b"key")
    server.start()

    def recorded(name):
        """A greeted link, and the bytes with which it would ask to touch that file."""
        connection = socket.create_connection(listener.getsockname(), 30, ("127.0.0.2", 0))
        link = sockets.enter_context(contextlib.closing(Wire(connection)))
        link.greeted(b"key", is_server=False)
        with mock.patch.object(link, "_write") as write:
            link.send(packed(((tmp_path / name).touch, (), {})))
        return link, write.call_args.args[0]

    with contextlib.closing(server), contextlib.ExitStack() as sockets:
        link, message = recorded("genuine")
        link.socket.sendall(message.replace(b"genuine", b"changed"))
        read_to_the_end(link.socket)
        assert not (tmp_path / "changed").exists()

        link, message = recorded("genuine")
        link.socket.sendall(message)
        link.receive()
        (tmp_path / "genuine").unlink()
        link.socket.sendall(message)
        read_to_the_end(link.socket)
        assert not (tmp_path / "genuine").exists()
