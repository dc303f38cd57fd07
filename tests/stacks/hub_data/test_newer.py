"""backends/models/hub/newer.json is what its script would write from this stack's transformers. If not, run that."""

import json
import sys
from pathlib import Path

import transformers

sys.path.append(str(Path(__file__).resolve().parents[3] / "tools/hub_data"))
import architectures
import generate


def test_the_release_the_types_and_the_conversions_are_current():
    text = generate.NEWER.read_text()
    newer, classes = json.loads(text), architectures.classes_by_type()
    assert newer["transformers"] == transformers.__version__
    stored = json.loads(generate.PINNED.read_text())["models"] | newer["models"]
    assert not classes.keys() - stored.keys()
    assert generate.newer_text({kind: stored[kind] for kind in classes}) == text
