"""Files of families in version 1, and the built-in families, give the layouts that the first release gave."""

import json

import pytest

from version_1 import CASES, FIRST_RELEASE, ROOT, fingerprints

RECORDED = json.loads((ROOT / "tests/data/families/version-1-layouts.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_file(case, tmp_path):
    assert fingerprints(case, tmp_path) == RECORDED[case]


@pytest.mark.parametrize("case", [case for case, (file, *_) in CASES.items() if file is FIRST_RELEASE])
def test_a_built_in_family(case, tmp_path):
    # The record was made with a file, and a family from a file had no engine's layout.
    assert fingerprints(case, tmp_path, with_file=False) | {"vllm:tp=2": None} == RECORDED[case]
