def sums(
    scores: int,
    rows: int,
    columns: int,
    is_bfloat16: bool,
    largest: int,
    totals: int,
    parallel: int,
    threads: int,
    /,
) -> None: ...
def normalize(
    scores: int,
    rows: int,
    columns: int,
    is_bfloat16: bool,
    largest: int,
    factors: int,
    parallel: int,
    threads: int,
    /,
) -> None: ...
