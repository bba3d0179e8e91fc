"""The example that goes from a raw click log to an AUC."""

import contextlib
import importlib
import io
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REAL = ROOT.parent / "shared" / "data" / "criteo-1999.csv"


def aucs(*arguments):
    sys.path.insert(0, str(ROOT / "examples" / "criteo"))
    sys.argv = ["train.py", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module("train").main()
    return [float(each) for each in re.findall(r"AUC (\S+)", output.getvalue())]


@pytest.mark.thorough
def test_it_learns_made_up_clicks_against_servers(job):
    first, second = job(2, 2, aucs, "--batch", 32, "--epochs", 2)
    assert (first[-1] > 0.75, second) == (True, [])


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared/data")
def test_it_learns_real_clicks(job):
    assert job(1, 1, aucs, REAL)[0][-1] > 0.62


def test_the_generator_reads_csv_as_it_reads_the_original(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "criteo")
    criteo = importlib.import_module("generator").Criteo
    fields = ["1", "", "-1", *["7"] * 11, *["68fd1e64"] * 25, ""]

    def samples(*lines):
        generator = criteo("test", 0, 1)
        return [each for line in lines for each in generator.generate_sample(line)]

    ((label, counts, ids),) = expected = samples("\t".join(fields) + "\n")
    assert (label[1], counts[1][:2], len(set(ids[1]))) == ([1], [0, 0], 26)
    assert samples("Id,Label,I1, c26\r\n", "\r\n", ",".join(["9", *fields]) + "\r\n") == expected
    with pytest.raises(ValueError, match="has 3"):
        samples("1,2,3\n")
