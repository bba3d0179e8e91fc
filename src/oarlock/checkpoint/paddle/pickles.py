"""This module reads and writes pickles of NumPy arrays and plain values.

Reading never passes arguments from the file to NumPy, whose constructors accept arrays of objects,
and so pointers. Placeholder classes record the arguments, and arrays are built afterwards.
"""

import itertools
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import IO, Any, NoReturn

import numpy as np

from oarlock.base.errors import CheckpointError, DamagedCheckpointError
from oarlock.base.limited import MOST_DEPTH
from oarlock.base.words import excerpt

_PLAIN_DTYPE = re.compile(r"[biufcSU]\d+")
_MOST_TUPLES = 2**22
_FREE_ITEMS, _ITEMS_FOR_A_BYTE = 2**20, 4
_CALLS = pickle.REDUCE + pickle.NEWOBJ + pickle.BUILD
#: Paddle's files have none of these.
_OTHER_CALLS = pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX
_MAKE_TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise pickle.UnpicklingError(f"it holds an array of NumPy's type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, data = state
        order: Any = "F" if is_fortran else "C"
        self.array = np.frombuffer(data, kind.dtype).reshape(shape, order=order)


def _scalar(kind: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, kind.dtype)[0]


def _lod_tensor(expression: str, names: dict[str, Any]) -> Any:
    """Paddle stores a `LoDTensor` as `eval("data", {"data": array})`."""
    if expression != "data":
        raise _RefusedError("builtins.eval")
    return names["data"]


def _latin1(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise _RefusedError(f"the codec {encoding}")
    return text.encode("latin1")


def _tuple(items: Iterable[Any] = ()) -> tuple[Any, ...]:
    """Build a tuple of bounded size. Hashing one recurses in C, and revisits its shared parts."""
    level = [made := tuple(items)]
    for _ in range(MOST_DEPTH):
        inner = (x for each in level for x in each if type(x) is tuple)
        if not (level := [*itertools.islice(inner, _MOST_TUPLES + 1)]):
            return made
        if len(level) > _MOST_TUPLES:
            break
    raise pickle.UnpicklingError("its tuples are nested too deeply")


_BUILTINS = {"tuple": _tuple, "set": set, "frozenset": frozenset, "complex": complex}
_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): _latin1,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _Array for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): _scalar for core in ("core", "_core")},
    **{
        (module, name): stand_in
        for module in ("builtins", "__builtin__")
        for name, stand_in in {**_BUILTINS, "eval": _lod_tensor, "bytes": lambda: b""}.items()
    },
}


class _RefusedError(Exception):
    pass


def _then_checking_tuple(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def checked(unpickler: Any) -> None:
        load(unpickler)
        _tuple(unpickler.stack[-1])

    return checked


def _charged(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """A call may copy its arguments, and two bytes of a file can mention a large one again."""

    def charged(unpickler: Any) -> None:
        given = unpickler.stack[-1]
        arguments = given if isinstance(given, tuple | list) else ()
        unpickler.file.charge(sum(len(x) for x in (given, *arguments) if isinstance(x, Sized)))
        load(unpickler)

    return charged


class _MeteredFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._credit = file, _FREE_ITEMS

    def read(self, size: int) -> bytes:
        return self._earning(self._file.read(size))

    def readline(self) -> bytes:
        return self._earning(self._file.readline())

    def charge(self, items: int) -> None:
        self._credit -= items
        if self._credit < 0:
            raise pickle.UnpicklingError("it would make many copies of the same data")

    def _earning(self, data: bytes) -> bytes:
        self._credit += _ITEMS_FOR_A_BYTE * len(data)
        return data


def _guarded(code: int, load: Callable[[Any], None]) -> Callable[[Any], None]:
    if code in _MAKE_TUPLES:
        return _then_checking_tuple(load)
    return _charged(load) if code in _CALLS else load


class _Opcodes(dict[int, Callable[[Any], None]]):
    def __missing__(self, code: int) -> NoReturn:
        raise pickle.UnpicklingError(f"it has the unknown instruction {code:#04x}")


class _Unpickler(pickle._Unpickler):
    """This extends the Python unpickler, as the C one allocates a table as long as a file asks."""

    admitted: Mapping[tuple[str, str], Any]
    dispatch = _Opcodes(
        (code, _guarded(code, load))
        for code, load in pickle._Unpickler.dispatch.items()
        if code not in pickle.BYTEARRAY8  # which fills its memory before it reads
        and code not in _OTHER_CALLS
    )

    def __init__(self, file: IO[bytes]) -> None:
        self.file = _MeteredFile(file)
        super().__init__(self.file)

    def find_class(self, module: str, name: str) -> Any:
        if (found := self.admitted.get((module, name))) is None:
            raise _RefusedError(f"{module}.{name}")
        # A pickle can set attributes of whatever it names, so it gets a function of its own.
        return found if isinstance(found, type) else lambda *arguments: found(*arguments)


def read(file: IO[bytes], name: str, classes: Mapping[tuple[str, str], type] | None = None) -> Any:
    """Return the file's object. Its arrays are read-only."""
    unpickler = _Unpickler(file)
    unpickler.admitted = {**_GLOBALS, **(classes or {})}
    try:
        return mapped(unpickler.load(), lambda each: each.array if type(each) is _Array else each)
    except _RefusedError as error:
        raise CheckpointError(
            f"{name} names {excerpt(error)}, which Paddle's format does not need. Loading it "
            "could run code."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        why = excerpt(error) or "it ends too soon"  # an EOFError, or a length past any memory
        raise DamagedCheckpointError(
            f"{name} is damaged, cut short, or not a file of Paddle's: {why}"
        ) from error


def mapped(tree: Any, convert: Callable[[Any], Any], seen: dict[int, Any] | None = None) -> Any:
    """Copy nested containers as built-in types. Whatever `convert` replaces is a leaf."""
    seen = {} if seen is None else seen
    if id(tree) not in seen:
        if (result := convert(tree)) is not tree:
            pass
        elif isinstance(tree, Mapping):
            kind = OrderedDict if isinstance(tree, OrderedDict) else dict
            result = kind((key, mapped(each, convert, seen)) for key, each in tree.items())
        elif isinstance(tree, list | tuple):
            items = [mapped(each, convert, seen) for each in tree]
            result = items if isinstance(tree, list) else tuple(items)
        seen[id(tree)] = tree, result  # a lazy mapping's items would die, and their ids be reused
    return seen[id(tree)][1]


class _PaddlePickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray):
            # NumPy's own recipe names a module that NumPy 1, and so Paddle 2.6, may not have.
            return np.ndarray, ((0,), "b"), np.asarray(obj).__reduce__()[2]
        return NotImplemented


def write(obj: Any, file: IO[bytes], protocol: int) -> None:
    pickler = _PaddlePickler(file, protocol)
    pickler.fast = True  # or it would keep a copy of every array until the end
    pickler.dump(obj)
