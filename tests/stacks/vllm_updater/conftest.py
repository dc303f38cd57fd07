import os
from pathlib import Path

import pytest

import tiny

# For vLLM's workers and Ray's actors, if they are not forked.
HERE = Path(__file__).parent
FOLDERS = [HERE, HERE.parent, HERE.parents[1] / "python", os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in FOLDERS if folder)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **tiny.EXPERTS)
