"""This module recognises a test of a tensor that only decides whether to raise, like `assert`.

A capture takes the other branch, and has the program check that at every step.
"""

import bisect
import dis
import functools
import types

#: These leave a frame's next test as it is, or turn it around.
_TRANSPARENT = dict.fromkeys(["TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN", "COPY"], False)
_TRANSPARENT["UNARY_NOT"] = True
#: These take nothing from the stack.
_PUSHES = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"),
    *("PUSH_NULL", "EXTENDED_ARG"),
)
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_LONGEST_PATH = 400


class Position:
    """A position is the instruction that a frame is running, with those that follow it."""

    def __init__(self, frame: types.FrameType) -> None:
        self._code = _instructions(frame.f_code)
        self._index = self._index_at(frame.f_lasti)
        self._index += self._code[self._index].opname == "PRECALL"

    @property
    def is_call(self) -> bool:
        """`bool(x)` and `x.item()` are calls. Any other instruction takes a truth value."""
        return self._code[self._index].opname.startswith("CALL")

    def value_that_does_not_raise(self) -> bool | None:
        """Return the truth value that avoids raising, or None unless exactly one branch raises."""
        now = self._code[self._index]
        if now.opname == "CONTAINS_OP":
            return self._passing(self._index + 1, is_negated=bool(now.arg))
        # From Python 3.13 on, a comparison takes its own result's truth value.
        return self._passing(self._index + (self.is_call or now.opname == "COMPARE_OP"))

    def is_only_compared(self) -> bool:
        """Tell whether the call's result goes into a comparison that decides whether to raise."""
        depth = 1  # This is the stack's depth from the result up.
        for index in range(self._index + 1, len(self._code) if self.is_call else 0):
            each = self._code[index]
            if each.opname == "SWAP" and depth <= 2:  # `low <= x < high`: SWAP, COPY, COMPARE_OP
                each = self._code[index := index + 2]
            if each.opname == "COMPARE_OP" and depth <= 2:
                return self._passing(index + 1) is not None
            is_on_top = depth == 1
            if each.opcode in _JUMPS or (is_on_top and not each.opname.startswith(_PUSHES)):
                return False
            depth += dis.stack_effect(each.opcode, each.arg)
            if depth <= 1 and not is_on_top:
                return False
        return False

    def _passing(self, index: int, is_negated: bool = False) -> bool | None:
        while self._code[index].opname in _TRANSPARENT:
            is_negated ^= _TRANSPARENT[self._code[index].opname]
            index += 1
        jump = self._code[index]
        if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
            return None
        jumps_if = jump.opname.endswith("_TRUE") != is_negated
        raising = self._raises(self._index_at(jump.argval)), self._raises(index + 1)
        return None if raising[0] == raising[1] else jumps_if != raising[0]

    def _raises(self, start: int) -> bool:
        """Tell whether every path from there soon comes to a `raise`."""
        frontier, met = [start], set[int]()
        while frontier:
            each = self._code[index := frontier.pop()]
            if each.opname.startswith(("RETURN", "YIELD", "FOR_ITER")) or len(met) > _LONGEST_PATH:
                return False
            if index in met or each.opname in ("RAISE_VARARGS", "RERAISE"):
                continue
            met.add(index)
            if each.opcode in _JUMPS:
                if each.argval <= each.offset:  # This is a loop.
                    return False
                frontier.append(self._index_at(each.argval))
            if each.opname not in _GOTOS:
                frontier.append(index + 1)
        return True

    def _index_at(self, offset: int) -> int:
        return bisect.bisect(self._code, offset, key=lambda each: each.offset) - 1


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
