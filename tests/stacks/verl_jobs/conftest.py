import importlib
import importlib.util

import pytest

pytest.register_assert_rewrite("inside")


@pytest.fixture(scope="session")
def engine():
    """The module for the one that this stack has."""
    return importlib.import_module("on_vllm" if importlib.util.find_spec("vllm") else "on_sglang")
