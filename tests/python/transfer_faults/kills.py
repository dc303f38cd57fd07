"""Kills and freezes real ranks, and sends each failed update again. docs/failures.md has the method.

PYTHONPATH=adapters:tests/python python tests/python/transfer_faults/kills.py \\
    [--trials N] [--seed N] [--timeout S] [--replicas N]
"""

import argparse
import itertools
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import reshard
from cluster import cluster_over

ENGINE_RANKS = 2
TRANSPORTS = ["shared_memory", "network"]
FATES = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
# The driver strikes at the first three. At the others the rank strikes itself, in that call of its source or sink.
FROM_OUTSIDE = ["idle", "random", "random connecting"]
MOMENTS = {
    "trainer": [*FROM_OUTSIDE, "random", "describe", "acquire", "release"],
    "engine": [*FROM_OUTSIDE, "random", "describe", "begin", "take", "commit"],
}


class Ordeal:
    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.seeds = itertools.count(1)
        self.version = 0
        self.seed_of = {}  # Of the last weights that were sent as each version.
        for place in range(ENGINE_RANKS * cluster.replicas):
            cluster.start_engine_rank(place, ENGINE_RANKS)
        self.restart_trainer()
        self.connecting = self.retry().connect

    def restart_trainer(self, but=None):
        self.cluster.end(process for process in self.cluster.trainers if process is not but)
        self.cluster.start_trainer(self.chance.randint(1, 3), axis=self.chance.randrange(2))

    def retry(self, meanwhile=lambda: None):
        """The same version with other weights, so that no byte of the failed update can pass."""
        seed = self.seed_of[self.version] = next(self.seeds)
        return self.cluster.update(self.version, seed, meanwhile)

    def trial(self, side, fate, moment):
        """Returns how long it took until every other rank knew, and how the victim was dealt with."""
        cluster, chance = self.cluster, self.chance
        span = self.retry().seconds
        if moment in ("describe", "random connecting"):
            self.restart_trainer()
            span += self.connecting
            for engine in cluster.engines:
                assert "trainer rank" in str(engine.ask("update", 0, 0))
        victim = chance.choice(cluster.trainers if side == "trainer" else cluster.engines)
        # A rank is forked, so it has whatever earlier tests have left this process.
        assert not (own := files_in_dev_shm(victim.pid) - files_in_dev_shm("self")), own

        if moment in FROM_OUTSIDE:
            delay = None if moment == "idle" else chance.uniform(0, 1.5 * span)
        else:
            victim.ask("set_trap", moment, FATES[fate])
        bystanders = [one for one in cluster.engines if victim.replica not in (None, one.replica)]
        others = [one for one in cluster.trainers + cluster.engines if one is not victim and one not in bystanders]
        unanswered, known, seconds = 0, {}, 0
        # A rank that had its last word before the blow learns of it in the next update.
        while unaware := [process for process in others if process not in known]:
            assert unanswered < 2, f"{unaware[0].name} does not miss {victim.name}"
            is_first = moment in FROM_OUTSIDE and unanswered == 0
            if is_first and delay is None:
                os.kill(victim.pid, FATES[fate])
            if not known:
                self.version += 1
                self.seed_of[self.version] = next(self.seeds)
            served = bystanders if cluster.trainers[0] in unaware else []
            for process in [*unaware, *served, victim]:
                process.tell("update", self.version, self.seed_of[self.version])
            if is_first and delay is not None:
                time.sleep(delay)
                os.kill(victim.pid, FATES[fate])
            start, unanswered = time.monotonic(), unanswered + 1
            answers = {process: process.answer() for process in unaware}
            known |= {process: answer for process, answer in answers.items() if isinstance(answer, reshard.Error)}
            seconds = max(seconds, time.monotonic() - start)
            for engine in served:
                assert isinstance(answer := engine.answer(), reshard.Report), f"replica {engine.replica}: {answer}"
                assert engine.ask("version") == self.version

        for process, error in known.items():
            assert isinstance(error, reshard.PeerError), f"{process.name}: {error!r}"
            assert victim.name in str(error), f"{process.name} does not name {victim.name}: {error}"
            if bystanders and process in cluster.trainers:
                assert str(error).startswith(f"replica {victim.replica}: "), error
                assert set(error.report.replicas) == {engine.replica for engine in bystanders}, error
        for engine in (process for process in cluster.engines if process is not victim):
            if (version := engine.ask("version")) is not None:
                assert engine.ask("holds", self.seed_of[version]), f"{engine.name} wrongly says that it has {version}"
        return seconds, self.recover(victim, fate, moment, unanswered)

    def recover(self, victim, fate, moment, unanswered):
        cluster = self.cluster
        is_trainer = victim in cluster.trainers
        # Rank 0 has the address, and a rank that has met no trainer yet cannot tell its own from the next.
        can_be_replaced = victim is not cluster.trainers[0] and moment != "random connecting"
        sequel = "restarted" if fate == "kill" else self.chance.choice(["woken", "replaced"][: 1 + can_be_replaced])

        def wake():
            os.kill(victim.pid, signal.SIGCONT)

        if sequel == "woken":
            wake()
            for _ in range(unanswered):
                victim.answer()
            self.retry()
            return sequel
        if sequel == "restarted":
            cluster.end([victim])
        if is_trainer:
            self.restart_trainer(but=victim)
        else:
            cluster.start_engine_rank(cluster.engines.index(victim), ENGINE_RANKS)
        self.retry(wake if sequel == "replaced" else lambda: None)
        if sequel == "replaced":
            last = [victim.answer() for _ in range(unanswered)][-1]
            assert isinstance(last, reshard.Error), f"{victim.name} woke up and succeeded"
            if is_trainer:
                assert isinstance(victim.ask("update", self.version, 0), reshard.Error)
            cluster.check(self.version, self.seed_of[self.version])
            cluster.end([victim])
        return sequel


def files_in_dev_shm(pid):
    names = Path(f"/proc/{pid}/maps").read_text().split()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            names.append(str(descriptor.readlink()))
    return {name for name in names if name.startswith("/dev/shm")}


def run(transport, trials, seed, timeout, replicas=1):
    """Yields the side, fate, moment, sequel and seconds of each trial."""
    chance = random.Random(f"{transport} {seed}")
    with cluster_over(transport, timeout, replicas) as cluster:
        ordeal = Ordeal(cluster, chance)
        for number, (side, fate) in zip(range(trials), itertools.cycle(itertools.product(MOMENTS, FATES))):
            moment = chance.choice(MOMENTS[side])
            try:
                seconds, sequel = ordeal.trial(side, fate, moment)
            except AssertionError as error:
                raise AssertionError(f"trial {number}, {fate} of a {side} rank at {moment!r}: {error}") from error
            yield side, fate, moment, sequel, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=2)
    parser.add_argument("--replicas", type=int, default=1, help="several fan out, and the unharmed must be updated")
    arguments = parser.parse_args()
    for transport in TRANSPORTS:
        times, counts = defaultdict(list), Counter()
        for side, fate, moment, sequel, seconds in run(
            transport, arguments.trials // len(TRANSPORTS), arguments.seed, arguments.timeout, arguments.replicas
        ):
            # The engine's timeout is the longer one. Three seconds are reshard's grace, and one is for a busy machine.
            # After a failure in fan-out, the grace comes a second time.
            assert seconds < 2 * arguments.timeout + 1 + 4 + 3 * (arguments.replicas > 1), (
                f"{fate} of a {side} rank at {moment!r}: {seconds} s"
            )
            times[side, fate].append(seconds)
            counts.update([moment, sequel])
        for (side, fate), seconds in times.items():
            print(
                f"{transport}, {fate} of a rank of the {side}: {len(seconds)} retried and right; all knew after "
                f"{median(seconds):.3f} s at the median, and {max(seconds):.3f} s at most"
            )
        print(f"{transport}: {dict(sorted(counts.items()))}", flush=True)


if __name__ == "__main__":
    main()
