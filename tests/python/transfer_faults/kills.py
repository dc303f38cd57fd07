"""Kills and freezes real ranks, and sends each failed update again. docs/development.md has the method.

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
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
# The driver sends the signal at the first three. At the others the rank does, in that call of its source or sink.
FROM_OUTSIDE = ["idle", "random", "random connecting"]
MOMENTS = {
    "trainer": [*FROM_OUTSIDE, "random", "describe", "acquire", "release"],
    "engine": [*FROM_OUTSIDE, "random", "describe", "begin", "take", "commit"],
}


class FaultTrials:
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

    def trial(self, side, fault_kind, moment):
        """Returns how long it took until every other rank knew, and how the faulty rank was dealt with."""
        cluster, chance = self.cluster, self.chance
        span = self.retry().seconds
        if moment in ("describe", "random connecting"):
            self.restart_trainer()
            span += self.connecting
            for engine in cluster.engines:
                assert "trainer rank" in str(engine.ask("update", 0, 0))
        faulty = chance.choice(cluster.trainers if side == "trainer" else cluster.engines)
        # A rank is forked, so it has whatever earlier tests have left this process.
        assert not (own := files_in_dev_shm(faulty.pid) - files_in_dev_shm("self")), own

        if moment in FROM_OUTSIDE:
            delay = None if moment == "idle" else chance.uniform(0, 1.5 * span)
        else:
            faulty.ask("set_fault", moment, SIGNALS[fault_kind])
        unaffected = [one for one in cluster.engines if faulty.replica not in (None, one.replica)]
        others = [one for one in cluster.trainers + cluster.engines if one is not faulty and one not in unaffected]
        unanswered, known, seconds = 0, {}, 0
        # A rank that had its last word before the signal learns of it in the next update.
        while unaware := [process for process in others if process not in known]:
            assert unanswered < 2, f"{unaware[0].name} does not miss {faulty.name}"
            is_first = moment in FROM_OUTSIDE and unanswered == 0
            if is_first and delay is None:
                os.kill(faulty.pid, SIGNALS[fault_kind])
            if not known:
                self.version += 1
                self.seed_of[self.version] = next(self.seeds)
            served = unaffected if cluster.trainers[0] in unaware else []
            for process in [*unaware, *served, faulty]:
                process.tell("update", self.version, self.seed_of[self.version])
            if is_first and delay is not None:
                time.sleep(delay)
                os.kill(faulty.pid, SIGNALS[fault_kind])
            start, unanswered = time.monotonic(), unanswered + 1
            answers = {process: process.answer() for process in unaware}
            known |= {process: answer for process, answer in answers.items() if isinstance(answer, reshard.Error)}
            seconds = max(seconds, time.monotonic() - start)
            for engine in served:
                assert isinstance(answer := engine.answer(), reshard.Report), f"replica {engine.replica}: {answer}"
                assert engine.ask("version") == self.version

        for process, error in known.items():
            assert isinstance(error, reshard.PeerError), f"{process.name}: {error!r}"
            assert faulty.name in str(error), f"{process.name} does not name {faulty.name}: {error}"
            if unaffected and process in cluster.trainers:
                assert str(error).startswith(f"replica {faulty.replica}: "), error
                assert set(error.report.replicas) == {engine.replica for engine in unaffected}, error
        for engine in (process for process in cluster.engines if process is not faulty):
            if (version := engine.ask("version")) is not None:
                assert engine.ask("holds", self.seed_of[version]), f"{engine.name} wrongly says that it has {version}"
        return seconds, self.recover(faulty, fault_kind, moment, unanswered)

    def recover(self, faulty, fault_kind, moment, unanswered):
        cluster = self.cluster
        is_trainer = faulty in cluster.trainers
        # Rank 0 has the address, and a rank that has met no trainer yet cannot tell its own from the next.
        can_be_replaced = faulty is not cluster.trainers[0] and moment != "random connecting"
        recovery = (
            "restarted" if fault_kind == "kill" else self.chance.choice(["woken", "replaced"][: 1 + can_be_replaced])
        )

        def wake():
            os.kill(faulty.pid, signal.SIGCONT)

        if recovery == "woken":
            wake()
            for _ in range(unanswered):
                faulty.answer()
            self.retry()
            return recovery
        if recovery == "restarted":
            cluster.end([faulty])
        if is_trainer:
            self.restart_trainer(but=faulty)
        else:
            cluster.start_engine_rank(cluster.engines.index(faulty), ENGINE_RANKS)
        self.retry(wake if recovery == "replaced" else lambda: None)
        if recovery == "replaced":
            last = [faulty.answer() for _ in range(unanswered)][-1]
            assert isinstance(last, reshard.Error), f"{faulty.name} woke up and succeeded"
            if is_trainer:
                assert isinstance(faulty.ask("update", self.version, 0), reshard.Error)
            cluster.check(self.version, self.seed_of[self.version])
            cluster.end([faulty])
        return recovery


def files_in_dev_shm(pid):
    names = Path(f"/proc/{pid}/maps").read_text().split()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            names.append(str(descriptor.readlink()))
    return {name for name in names if name.startswith("/dev/shm")}


def run(transport, trials, seed, timeout, replicas=1):
    """Yields the side, fault_kind, moment, recovery and seconds of each trial."""
    chance = random.Random(f"{transport} {seed}")
    with cluster_over(transport, timeout, replicas) as cluster:
        runner = FaultTrials(cluster, chance)
        for number, (side, fault_kind) in zip(range(trials), itertools.cycle(itertools.product(MOMENTS, SIGNALS))):
            moment = chance.choice(MOMENTS[side])
            try:
                seconds, recovery = runner.trial(side, fault_kind, moment)
            except AssertionError as error:
                raise AssertionError(f"trial {number}, {fault_kind} of a {side} rank at {moment!r}: {error}") from error
            yield side, fault_kind, moment, recovery, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=2)
    parser.add_argument("--replicas", type=int, default=1, help="several fan out, and the unharmed must be updated")
    arguments = parser.parse_args()
    for transport in TRANSPORTS:
        times, counts = defaultdict(list), Counter()
        for side, fault_kind, moment, recovery, seconds in run(
            transport, arguments.trials // len(TRANSPORTS), arguments.seed, arguments.timeout, arguments.replicas
        ):
            # The engine's timeout is the longer one. Three seconds are reshard's grace, and one is for a busy machine.
            # After a failure in fan-out, the grace comes a second time.
            assert seconds < 2 * arguments.timeout + 1 + 4 + 3 * (arguments.replicas > 1), (
                f"{fault_kind} of a {side} rank at {moment!r}: {seconds} s"
            )
            times[side, fault_kind].append(seconds)
            counts.update([moment, recovery])
        for (side, fault_kind), seconds in times.items():
            print(
                f"{transport}, {fault_kind} of a rank of the {side}: {len(seconds)} retried and right; all knew after "
                f"{median(seconds):.3f} s at the median, and {max(seconds):.3f} s at most"
            )
        print(f"{transport}: {dict(sorted(counts.items()))}", flush=True)


if __name__ == "__main__":
    main()
