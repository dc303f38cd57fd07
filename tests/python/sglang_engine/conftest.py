import gc

import cpu_sglang  # noqa: F401  It must be the first to import SGLang.


def pytest_collection_finish():
    gc.freeze()  # Or each forked process would copy every page that a collection touches.


def pytest_unconfigure():
    gc.unfreeze()
