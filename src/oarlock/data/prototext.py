"""This module reads and writes as much of Protocol Buffers' text format as a
`DataFeedDesc` uses.
"""

import codecs
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

from oarlock.base.errors import ArgumentError, unknown_name
from oarlock.base.words import excerpt

#: A schema gives each field's type, in the order of printing: a scalar, a message, or a list of
#: either.
Schema: TypeAlias = Mapping[str, Any]
Message: TypeAlias = dict[str, Any]

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[\w.+-]+|\S""")
_STRING = re.compile(r"""(["']).*\1""")
_CLOSERS = {"{": "}", "<": ">"}
_TRUTHS = dict.fromkeys(["true", "True", "t", "1"], True) | dict.fromkeys(
    ["false", "False", "f", "0"], False
)


def loads(text: str, schema: Schema, source: str) -> Message:
    """
    >>> loads('size: 3  part { name: "a" }', {"size": int, "part": [{"name": str}]}, "example")
    {'size': 3, 'part': [{'name': 'a'}]}
    """
    return _Parser(text, source).message(schema, closer="")


def dumps(message: Message, schema: Schema) -> str:
    return "".join(f"{line}\n" for line in _lines(message, schema))


def _lines(message: Message, schema: Schema) -> Iterator[str]:
    for name, kind in schema.items():
        if name not in message:
            continue
        for value in message[name] if isinstance(kind, list) else [message[name]]:
            if isinstance(value, dict):
                inner = _lines(value, kind[0] if isinstance(kind, list) else kind)
                yield from (f"{name} {{", *(f"  {line}" for line in inner), "}")
            else:
                yield f"{name}: {_quoted(value) if isinstance(value, str) else str(value).lower()}"


def _quoted(text: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
    spelt = (
        each if each.isprintable() else "".join(f"\\{byte:03o}" for byte in each.encode())
        for each in text.translate(str.maketrans(escapes))
    )
    return f'"{"".join(spelt)}"'


class _Parser:
    def __init__(self, text: str, source: str) -> None:
        self._text, self._source = text, source
        self._matches = (each for each in _TOKEN.finditer(text) if not each[0].startswith("#"))
        self._token, self._position = "", 0
        self._advance()

    def message(self, schema: Schema, closer: str) -> Message:
        message: Message = {}
        while not self._accept(closer):
            if not (name := self._token).isidentifier():
                self._expected("a field's name" + f" or {closer!r}" * bool(closer))
            if name not in schema:
                self._fail(str(unknown_name("field", name, schema)))
            if name in message and not isinstance(schema[name], list):
                self._fail(f"{name} is set twice.")
            self._advance()
            self._accept(":")
            if isinstance(kind := schema[name], list):
                message.setdefault(name, []).extend(self._values(name, kind[0]))
            else:
                message[name] = self._value(name, kind)
            self._accept(",", ";")
        return message

    def _values(self, name: str, kind: Any) -> Iterator[Any]:
        if not self._accept("["):
            yield self._value(name, kind)
            return
        while not self._accept("]"):
            yield self._value(name, kind)
            self._accept(",")

    def _value(self, name: str, kind: Any) -> Any:
        if isinstance(kind, Mapping):
            if self._token not in _CLOSERS:
                self._expected(f"'{{' after {name}")
            return self.message(kind, _CLOSERS[self._advance()])
        if kind is bool and self._token in _TRUTHS:
            return _TRUTHS[self._advance()]
        if kind is int and re.fullmatch(r"[+-]?(0|[1-9][0-9]{0,18})", self._token):
            return int(self._advance())
        if kind is not str or not _STRING.fullmatch(self._token):
            wanted = {bool: "true or false", int: "a whole number", str: "text in quotes"}[kind]
            self._expected(f"{wanted} for {name}")
        return self._string()

    def _string(self) -> str:
        """Read a string. Adjacent strings are joined, and escapes stand for bytes of UTF-8."""
        escaped = ""
        while _STRING.fullmatch(self._token):
            escaped += self._advance()[1:-1]
        try:
            return codecs.decode(escaped.encode(), "unicode_escape").encode("latin-1").decode()
        except UnicodeError:
            self._fail(f"The escapes in {escaped!r} do not spell UTF-8.")

    def _advance(self) -> str:
        """Move to the next token, and return the present one. The token after the last is empty."""
        token, match = self._token, next(self._matches, None)
        self._token, self._position = (match[0], match.start()) if match else ("", self._position)
        return token

    def _accept(self, *tokens: str) -> bool:
        if is_there := self._token in tokens:
            self._advance()
        return is_there

    def _expected(self, what: str) -> NoReturn:
        self._fail(f"Expected {what}, not {repr(self._token) if self._token else 'the end'}.")

    def _fail(self, problem: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        raise ArgumentError(f"{self._source}, line {line}: {excerpt(problem, 400)}")
