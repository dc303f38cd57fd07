"""backends/models/hub/transformers.json is what its script would write now. If not, run that again."""

import json
import random
import sys
from pathlib import Path

import pytest
import transformers

sys.path.append(str(Path(__file__).resolve().parents[3] / "tools/hub_data"))
import architectures
import generate

TEXT = generate.PATH.read_text()
DATA = json.loads(TEXT)


def test_the_release_the_types_and_the_conversions_are_current():
    assert DATA["transformers"] == transformers.__version__
    assert DATA["models"].keys() == architectures.classes_by_type().keys() | generate.NEWER.keys()
    assert generate.text_of(DATA["models"]) == TEXT


# Building them all takes minutes.
@pytest.mark.parametrize("kind", ["gemma3", "t5", "hy_v3", *random.Random(0).sample(sorted(DATA["models"]), 5)])
def test_an_architecture_is_current(kind):
    assert architectures.entry_of(kind, architectures.classes_by_type()[kind]) == DATA["models"][kind]
