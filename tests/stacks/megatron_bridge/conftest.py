import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "python" / "vllm_engine"))


@pytest.fixture
def address():
    from jobs import free_address

    return free_address()
