"""A rank gets its own copy of a call's tensors, and of whatever a notebook has defined."""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import multiprocessing
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from oarlock.base.errors import ArgumentError


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler handles two things that functions need and cloudpickle lacks."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            # cloudpickle fails on these, and `torch.backends.cudnn` is one.
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, CodeType):
            # cloudpickle drops the source file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def is_main_importable() -> bool:
    """Tell whether a new process runs the main module again, and so has what that defines."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return bool(spec.name.rpartition(".")[2] != "__main__")
    return Path(getattr(main, "__file__", "")).is_file()


@contextlib.contextmanager
def without_missing_main_file() -> Iterator[None]:
    """Hide a main module's file name such as `<stdin>`, which a new process would try to run."""
    names = vars(sys.modules["__main__"])
    is_missing = "__file__" in names and not Path(names["__file__"]).is_file()
    hidden = {"__file__": names.pop("__file__")} if is_missing else {}
    try:
        yield
    finally:
        names.update(hidden)


class CallByValue:
    """A new process gets this call together with all that it uses of the main module."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._function, self._args = function, args

    def __call__(self) -> Any:
        return self._function(*self._args)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the call now, since a queue or a lock lets itself be sent only during a start."""
        pickler = _MainPickler(buffer := io.BytesIO())
        try:
            pickler.dump((self._function, self._args))
        except (TypeError, pickle.PicklingError) as error:
            raise ArgumentError(
                "spawn sends the ranks this function with its arguments and the global variables "
                f"that it uses, and one of those cannot be sent: {error}. Create that object "
                "inside the function."
            ) from error
        pickler.dump(({**pickler.definitions}, {**pickler.sources}))
        return functools.partial, (_load_and_call, buffer.getvalue())


class _MainPickler(FunctionPickler):
    """This also pickles what `multiprocessing` can share, and notes what it meets of the cells."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: dict[str, object] = {}
        self.sources: dict[str, list[str]] = {}
        self._sharing: Any = ForkingPickler(io.BytesIO()).dispatch_table

    def reducer_override(self, obj: Any) -> Any:
        kind, main = type(obj), vars(sys.modules["__main__"])
        if issubclass(kind, type | FunctionType) and main.get(name := obj.__name__) is obj:
            self.definitions[name] = obj
        elif kind is CodeType and not Path(obj.co_filename).is_file():
            self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
        elif kind in self._sharing and kind not in self.dispatch_table and not _is_private(obj):
            return self._sharing[kind](obj)
        return super().reducer_override(obj)


class CallByName:
    """A new process imports this call's function, and gets its own copies of the tensors."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._call = functools.partial(function, *args)

    def __call__(self) -> Any:
        return self._call()

    def __reduce__(self) -> tuple[Any, ...]:
        _CopyingPickler(buffer := io.BytesIO()).dump(self._call)
        return pickle.loads, (buffer.getvalue(),)


class _CopyingPickler(ForkingPickler):
    def reducer_override(self, obj: Any) -> Any:
        is_copied = type(obj) in self.dispatch_table and _is_private(obj)
        return obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL) if is_copied else NotImplemented


def _is_private(obj: Any) -> bool:
    """Tell whether it is a tensor or a storage of which each rank must get a copy.

    PyTorch would move it into shared memory, and all ranks would then update one model.
    """
    with warnings.catch_warnings(action="ignore"):  # of a typed storage, which a tensor pickles as
        return hasattr(obj, "is_shared") and not (obj.device.type == "cpu" and obj.is_shared())


def _load_and_call(pickled: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    (function, args), (definitions, sources) = unpickler.load(), unpickler.load()
    vars(sys.modules["__main__"]).update(definitions)  # `pickle` looks for classes there
    for name, lines in sources.items():
        linecache.cache[name] = len("".join(lines)), None, lines, name
    # A loader's workers could not import those definitions either, so they start as in a notebook.
    multiprocessing.set_start_method(None, force=True)
    return function(*args)
