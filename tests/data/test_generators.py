"""Data generators."""

import io
import sys

import numpy as np
import pytest
from slot_files import examples_in, opened

from oarlock.base.errors import PipeError
from oarlock.distributed.fleet import MultiSlotDataGenerator, MultiSlotStringDataGenerator

SCRIPT = """
import sys
from oarlock.data.generators import MultiSlotDataGenerator

class Generator(MultiSlotDataGenerator):
    def generate_sample(self, line):
        def reader():
            words = [int(each) for each in line.split(",")]
            names = "label", "dense", "words", "weights"
            yield zip(names, [[True], [0.5, len(words)], words, [2.0]]) if any(words) else None
        return reader

Generator().run_from_stdin()
assert not {"torch", "numpy"} & sys.modules.keys()
"""


def yielding(*samples, base=MultiSlotDataGenerator):
    return type("Generator", (base,), {"generate_sample": lambda self, line: iter(samples)})()


def test_a_generator_in_a_pipe_feeds_a_dataset(write):
    script, good, bad = write(SCRIPT, f"5,{2**64 - 1}\n0\n7", "5\nfive\n")
    command = f"{sys.executable} {script}"
    assert examples_in(opened([good], pipe_command=command)) == [
        ((1,), (0.5, 2), (5, -1), (2,)),
        ((1,), (0.5, 1), (7,), (2,)),
    ]
    with pytest.raises(PipeError, match=r"(?s)ValueError.*line 2 of the input: 'five"):
        opened([bad], pipe_command=command)


def test_arrays_and_text_are_printed(capsys):
    yielding([("a", np.array([1, 2])), ("b", [np.float32(0.5), np.int64(3)])]).run_from_memory()
    yielding([("a", ["007", "1e3\n", 4])], base=MultiSlotStringDataGenerator).run_from_memory()
    assert capsys.readouterr().out == "2 1 2 2 0.5 3\n3 007 1e3 4\n"


def test_generate_batch_sees_so_many_samples_at_a_time(capsys, monkeypatch):
    class Reversing(MultiSlotDataGenerator):
        def generate_sample(self, line):
            yield [("number", [int(line)])]

        def generate_batch(self, samples):
            return lambda: reversed(samples)

    monkeypatch.setattr(sys, "stdin", io.StringIO("1\n2\n3\n4\n5\n"))
    generator = Reversing()
    generator.set_batch(2)
    generator.run_from_stdin()
    assert capsys.readouterr().out.split()[1::2] == ["2", "1", "4", "3", "5"]


@pytest.mark.parametrize(
    ("generator", "complaint"),
    [
        (yielding([("a", [])]), "Slot 'a' needs a list of one value or more"),
        (yielding([("a", 1)]), "Slot 'a' needs a list"),
        (yielding([("a", ["1"])]), "use a MultiSlotStringDataGenerator"),
        (yielding([("a", ["1 2"])], base=MultiSlotStringDataGenerator), "not one word"),
        (yielding([]), "has no slots"),
        (yielding({"a": [1]}), "A sample is a list of"),
        (yielding([("a", [1])], [("b", [1])]), r"first has \['a'\] and a later one has \['b'\]"),
    ],
)
def test_a_bad_sample_is_explained(generator, complaint):
    with pytest.raises(ValueError, match=complaint):
        generator.run_from_memory()


def test_generate_sample_must_be_defined():
    with pytest.raises(NotImplementedError, match="must define generate_sample"):
        MultiSlotDataGenerator().run_from_memory()
