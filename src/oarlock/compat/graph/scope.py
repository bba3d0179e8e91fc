"""A scope keeps the values of persistable variables between runs."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from oarlock.base.errors import ArgumentTypeError
from oarlock.sparse.lod import LoDTensor


class ScopeVariable:
    """This holds the value of one variable in a scope."""

    def __init__(self) -> None:
        self.tensor = LoDTensor()
        #: For a parameter of `sparse_embedding`, this is the `SparseEmbedding` with its rows.
        self.table: Any = None

    def get_tensor(self) -> LoDTensor:
        return self.tensor


class Scope:
    """A scope holds values by name, and also sees those of its parents."""

    def __init__(self) -> None:
        self._slots: dict[str, ScopeVariable] = {}
        self._parent: Scope | None = None
        self._kids: list[Scope] = []

    def var(self, name: str) -> ScopeVariable:
        """Return this scope's own variable of that name, and make it if it is missing."""
        return self._slots.setdefault(name, ScopeVariable())

    def find_var(self, name: str) -> ScopeVariable | None:
        """Return the variable of that name, here or in a parent, or None.

        See its `get_tensor()`.
        """
        return self._slots.get(name) or (self._parent.find_var(name) if self._parent else None)

    def local_var_names(self) -> list[str]:
        """Return the names in this scope itself, without its parents'."""
        return list(self._slots)

    def erase(self, names: Iterable[str]) -> None:
        """Remove those of the names that this scope itself has."""
        for name in names:
            self._slots.pop(name, None)

    def new_scope(self) -> "Scope":
        """Return a child scope, which sees this one's variables."""
        self._kids.append(kid := Scope())
        kid._parent = self
        return kid

    def drop_kids(self) -> None:
        """Release the child scopes."""
        self._kids.clear()


_scopes = [Scope()]


def global_scope() -> Scope:
    """Return the scope that runs use, unless they are given another."""
    return _scopes[-1]


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make that the global scope, inside a `with`."""
    if not isinstance(scope, Scope):
        raise ArgumentTypeError(f"Expected a Scope, not a {type(scope).__name__}.")
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.pop()
