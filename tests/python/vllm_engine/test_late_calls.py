"""A vllm.LLM has one socket, which two threads must never write to at once."""

import vllm_ranks  # noqa: F401

# isort: split
import threading
from types import SimpleNamespace

import pytest

import reshard
from reshard.vllm._llm import LocalClient


class FrozenLlm:
    def __init__(self):
        self.calls, self.thawed = [], threading.Event()
        self.llm_engine = SimpleNamespace(engine_core=None, is_sleeping=lambda: self.calls.append("is_sleeping"))

    def get_weight_version(self):
        self.calls.append("version")
        self.thawed.wait()


def test_a_late_call_is_followed_by_no_other_until_it_has_ended():
    llm = FrozenLlm()
    for _ in range(2):
        with pytest.raises(reshard.PeerError, match="did not answer the status"):
            LocalClient(llm, "keep", 2).status(None)
    assert llm.calls == ["version"]
    llm.thawed.set()
    assert not LocalClient(llm, "keep", 60)._is_sleeping()
    assert llm.calls == ["version", "is_sleeping"]
