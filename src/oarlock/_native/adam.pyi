from collections.abc import Sequence

def update(
    addresses: Sequence[int], count: int, is_bfloat16: bool, settings: Sequence[float], /
) -> None: ...
