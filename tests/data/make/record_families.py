"""Records families/version-1-layouts.json. Run it with the `reshard` package of the first release."""

import json
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[2]
sys.path.append(str(TESTS / "python/trainers"))

from version_1 import CASES, fingerprints  # noqa: E402

with tempfile.TemporaryDirectory() as scratch:
    recorded = {case: fingerprints(case, Path(scratch)) for case in CASES}
(TESTS / "data/families/version-1-layouts.json").write_text(json.dumps(recorded, indent=1) + "\n")
