import sys
from pathlib import Path

import pytest

# These tests start workers as those of tests/python/vllm_engine do, but under each release of vLLM.
PYTHON_TESTS = Path(__file__).parents[2] / "python"
sys.path += [str(PYTHON_TESTS), str(PYTHON_TESTS / "vllm_engine")]


@pytest.fixture
def address():
    from jobs import free_address

    return free_address()
