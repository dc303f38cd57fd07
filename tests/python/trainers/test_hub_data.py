"""backends/models/hub/transformers.json is what its script would write now. If not, run that again."""

import json
import random
import sys
from pathlib import Path

import pytest
import transformers
from packaging.version import Version

sys.path.append(str(Path(__file__).resolve().parents[3] / "tools/hub_data"))
import architectures
import generate

TEXT = generate.PINNED.read_text()
DATA = json.loads(TEXT)


def test_the_release_the_types_and_the_conversions_are_current():
    assert DATA["transformers"] == transformers.__version__
    assert DATA["models"].keys() == architectures.classes_by_type().keys()
    assert generate.pinned_text(DATA["models"]) == TEXT


# Building them all takes minutes.
@pytest.mark.parametrize("kind", ["gemma3", "t5", "hy_v3", *random.Random(0).sample(sorted(DATA["models"]), 5)])
def test_an_architecture_is_current(kind):
    assert architectures.entry_of(kind, architectures.classes_by_type()[kind]) == DATA["models"][kind]


def test_the_newer_release_builds_on_the_pinned_one():
    newer = json.loads(generate.NEWER.read_text())
    assert Version(newer["transformers"]) > Version(DATA["transformers"])
    for kind in newer["models"].keys() & DATA["models"].keys():
        old, new = DATA["models"][kind], newer["models"][kind]
        assert all(old.get(key) == new.get(key) for key in {*old, *new} - set(generate.STRUCTURE)), kind
