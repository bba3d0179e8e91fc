"""The source keeps the conventions of CONTRIBUTING.md that no linter checks."""

import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src/oarlock"


def test_no_two_classes_of_the_core_share_a_name():
    places = defaultdict(list)
    for file in SOURCE.rglob("*.py"):
        # Paddle repeats some names, and an integration takes those of its library.
        if file.relative_to(SOURCE).parts[0] not in ("compat", "integrations"):
            for node in ast.parse(file.read_text("utf-8")).body:
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append(str(file.relative_to(SOURCE)))
    assert "DistModel" in places
    assert {name: files for name, files in places.items() if len(files) > 1} == {}
