from pathlib import Path

import pytest

from oarlock.base import limited
from oarlock.base.errors import CheckpointError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_in_any_unicode(tmp_path, encoding):
    (path := tmp_path / "a.json").write_text('{"é": [1]}\r\n', encoding=encoding)
    assert limited.read_json(path, path.stat().st_size) == {"é": [1]}


def test_a_file_past_the_limit_is_refused_even_if_it_has_no_end(tmp_path):
    (path := tmp_path / "a.json").write_bytes(b" " * 1025)
    for each in (path, Path("/dev/zero")):
        with pytest.raises(ValueError, match="larger than the limit of 1 KiB"):
            limited.read_json(each, 1024)


def test_nesting_has_a_limit():
    assert limited.parse_json('{"a":[' * 50 + "]}" * 50)
    for text in ('{"a":[' * 50 + "[]" + "]}" * 50, "[" * 200_000):
        with pytest.raises(ValueError, match="deeper than the limit of 100"):
            limited.parse_json(text)


def test_errors_escape_what_a_terminal_would_obey():
    assert str(CheckpointError("No a\x1b[2J\r.\n\tNor é.")) == "No a\\x1b[2J\\r.\n\tNor é."
