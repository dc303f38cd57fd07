"""Options that the two sides merge. What one side asks for is never turned off by the other in silence."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import reshard
from toys import alone, module


def outcome(address, of_trainer, of_engine, apart):
    """The engine's report, or its error. `apart` gives it a thread, and so a connection, of its own."""
    sender = reshard.Sender(module(w=torch.ones(4)), address, options=replace(of_trainer, timeout=20))
    options = replace(of_engine, timeout=20)
    with ThreadPoolExecutor(1) as pool, sender:

        def receiver():
            return reshard.Receiver(module(w=torch.zeros(4)), address, options=options)

        with pool.submit(receiver).result() if apart else receiver() as engine:
            received = pool.submit(engine.receive) if apart else None
            try:
                sender.send(1)
            except reshard.InputError as error:
                return str(error)
            return received.result() if apart else engine.receive()


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("digest", True, False),
        ("digest", False, True),
        ("keep_device_memory", False, True),
        ("transport", "shared_memory", "network"),
        ("only", ["w"], ["w", "b"]),
    ],
)
def test_two_values_that_differ_are_refused(address, name, one, other, apart):
    def both():
        refusal = outcome(address, reshard.Options(**{name: one}), reshard.Options(**{name: other}), apart)
        assert f"the option {name} " in refusal

    alone(both)


@pytest.mark.parametrize(
    ("of_trainer", "of_engine", "is_on"),
    [(None, None, True), (False, None, False), (None, False, False), (None, True, True), (False, False, False)],
)
def test_a_side_that_leaves_the_digest_alone_follows_the_other(address, of_trainer, of_engine, is_on):
    def both():
        report = outcome(address, reshard.Options(digest=of_trainer), reshard.Options(digest=of_engine), True)
        assert (report.digest is not None) == is_on

    alone(both)
