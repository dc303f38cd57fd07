import gc

import pytest

import launching  # It must be the first to import SGLang.

# isort: split
from sglang.srt.managers.scheduler import Scheduler

from checkpoints import versions
from reshard.sglang import LOADER


def pytest_collection_finish():
    gc.freeze()  # Or each forked process would copy every page that a collection touches.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return versions("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def no_flush(tmp_path_factory):
    """While this file exists, `sharded` fails to flush, as it does when it holds requests."""
    return tmp_path_factory.mktemp("switches") / "no_flush"


@pytest.fixture(scope="session")
def sharded(folders, no_flush):
    def before():
        flush = Scheduler.flush_cache
        Scheduler.flush_cache = lambda *arguments, **keywords: not no_flush.exists() and flush(*arguments, **keywords)

    with launching.server(folders[0], tp_size=2, custom_weight_loader=[LOADER], before=before) as running:
        yield running


@pytest.fixture(scope="session")
def stock(folders):
    """It has no loader of ours, and starts with random weights, as under verl."""
    with launching.server(folders[0], load_format="dummy", api_key=None) as running:
        yield running
