"""The quick forms of kills.py and endurance.py."""

import pytest

import endurance
import kills


@pytest.mark.parametrize(("transport", "replicas"), [("shared_memory", 1), ("network", 1), ("network", 3)])
def test_a_killed_or_frozen_rank_is_named_and_the_retry_is_right(transport, replicas):
    trials = list(kills.run(transport, trials=4, seed=1, timeout=4, replicas=replicas))
    assert len({(side, fault_kind) for side, fault_kind, *_ in trials}) == 4


@pytest.mark.parametrize("restart_every", [None, 10])
@pytest.mark.parametrize("transport", kills.TRANSPORTS)
def test_memory_descriptors_and_threads_stay_level(transport, restart_every):
    _, gains = endurance.run(transport, 100, restart_every)
    assert gains["descriptors"] <= 0
    assert gains["threads"] <= 0
    assert gains["Python blocks"] < 90  # One for each update.
    assert gains["resident bytes"] < 1 << 20
