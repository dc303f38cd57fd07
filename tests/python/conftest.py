import os

# Threads do not survive the forks that jobs.py makes.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import pytest

from jobs import free_address


@pytest.fixture
def address():
    return free_address()
