"""The quick form of fuzz_messages.py."""

import fuzz_messages
from toys import alone


def test_damaged_messages_are_accepted_or_refused():
    def fuzz():
        counts = fuzz_messages.run(rounds=400, seed=1)
        assert len(counts) == 6, counts

    alone(fuzz)
