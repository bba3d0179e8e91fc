"""Recognises a test of a tensor that only decides whether to raise, as an `assert` does.

A capture takes the other branch, and has the program check that at every step.
"""

import dis
import types

#: These leave a frame's next test as it is, or turn it around.
_TRANSPARENT = {"TO_BOOL": False, "EXTENDED_ARG": False, "UNARY_NOT": True, "NOT_TAKEN": False}
_LONGEST_PATH = 400


def value_that_does_not_raise(frame: types.FrameType) -> bool | None:
    """For the truth value that the frame is taking now. None unless just one branch raises."""
    code = list(dis.get_instructions(frame.f_code))
    index = max(i for i, each in enumerate(code) if each.offset <= frame.f_lasti)
    if "CALL" in code[index].opname:  # `bool(x)` or `x.item()`
        index += 1 + (code[index].opname == "PRECALL")
    is_negated = False
    while code[index].opname in _TRANSPARENT:
        is_negated ^= _TRANSPARENT[code[index].opname]
        index += 1
    jump = code[index]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None
    target = next(i for i, each in enumerate(code) if each.offset == jump.argval)
    jumps_if = jump.opname.endswith("_TRUE") != is_negated
    raising = _raises(code[target:]), _raises(code[index + 1 :])
    return None if raising[0] == raising[1] else jumps_if != raising[0]


def _raises(code: list[dis.Instruction]) -> bool:
    """Whether it comes to a `raise`, with no branch on the way."""
    for each in code[:_LONGEST_PATH]:
        if each.opname == "RAISE_VARARGS":
            return True
        if "JUMP" in each.opname or each.opname.startswith(("RETURN", "FOR_ITER", "YIELD")):
            return False
    return False
