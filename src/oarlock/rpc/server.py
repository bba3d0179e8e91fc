"""A server runs calls. Each connection has a thread, so no caller waits for another."""

import collections
import contextlib
import socket
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial

from oarlock.base.threads import start_thread
from oarlock.rpc import wire
from oarlock.rpc.packing import Parts, packed, unpacked
from oarlock.rpc.wire import Wire

#: If more connections than this have yet to prove the secret, the oldest is dropped.
_MOST_STRANGERS = 256


class Server:
    """Each connection's thread serves inside `with session()`, and leaves it on a hang-up."""

    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        session: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._listener, self._secret, self._session = listener, secret, session
        self._strangers = collections.OrderedDict[socket.socket, None]()
        self._connections: set[socket.socket] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def start(self) -> None:
        start_thread("oarlock rpc", self._accept, stop=self.close)

    def close(self) -> None:
        """Stop serving. Answers that are being sent still arrive."""
        self._is_closed = True
        _interrupt(self._listener, socket.SHUT_RDWR)
        self._listener.close()
        with self._lock:
            for connection in self._connections:
                _interrupt(connection, socket.SHUT_RD)

    def disown(self) -> None:
        """A forked child closes its copies, or it would keep a dead worker's connections open."""
        for each in (self._listener, *self._connections):
            each.close()

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # it is closed, or out of files for now
                time.sleep(0.01)
                continue
            with self._lock:
                self._connections.add(connection)
                self._strangers[connection] = None
                if len(self._strangers) > _MOST_STRANGERS:
                    _interrupt(self._strangers.popitem(last=False)[0], socket.SHUT_RDWR)
            start_thread("oarlock rpc", partial(self._serve, connection), stop=self.close)

    def _serve(self, connection: socket.socket) -> None:
        with self._session(), contextlib.suppress(OSError):
            link = Wire(connection)
            link.deadline = time.monotonic() + wire.SECONDS_TO_GREET
            link.greeted(self._secret, is_server=True).deadline = None
            with self._lock:
                self._strangers.pop(connection, None)
            while True:
                link.send(_answer(link.receive()))
        with self._lock:
            self._strangers.pop(connection, None)
            self._connections.discard(connection)
            connection.close()


def _answer(request: Parts) -> Parts:
    """Run a call, and pack its result, or else its error's pickle and traceback."""
    try:
        function, args, kwargs = unpacked(request)
        wire.check_size(answer := packed((function(*args, **kwargs), None, None)))
        return answer
    except BaseException as error:  # even SystemExit must not end the worker
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        pickled = None
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):
                pickled = [bytes(each) for each in packed(error)]
        return packed((None, pickled, text))


def _interrupt(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)
