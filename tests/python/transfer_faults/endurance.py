"""Runs many updates in a row, checks the bits of each, and prints what the processes hold early and late.

PYTHONPATH=adapters:tests/python python tests/python/transfer_faults/endurance.py [--updates N] [--restart-every N]
"""

import argparse
from statistics import median

from cluster import cluster_over

MEASURES = ["resident bytes", "Python blocks", "descriptors", "threads", "mappings"]


def run(transport, updates, restart_every=None):
    """Returns each update's seconds, and for each measure the most that any process gained after the first tenth.

    With `restart_every`, an engine rank is replaced that often, so that the other three connect anew.
    """
    with cluster_over(transport, timeout=60) as cluster:
        cluster.start_trainer(2, axis=0)
        for rank in range(2):
            cluster.start_engine_rank(rank, 2)
        lasting = [*cluster.trainers, *cluster.engines[: 1 if restart_every else 2]]
        seconds = []
        for version in range(1, updates + 1):
            if restart_every and version % restart_every == 0:
                cluster.end(cluster.engines[1:])
                cluster.start_engine_rank(1, 2)
                for trainer in cluster.trainers:
                    trainer.tell("update", version, 0)
                assert all("engine rank 1 is gone" in str(trainer.answer()) for trainer in cluster.trainers)
            seconds.append(cluster.update(version, seed=version).seconds)
            if version == updates // 10:
                early = [process.ask("usage") for process in lasting]
        late = [process.ask("usage") for process in lasting]
    gains = [[after - before for before, after in zip(*pair, strict=True)] for pair in zip(early, late, strict=True)]
    return seconds, dict(zip(MEASURES, map(max, zip(*gains, strict=True)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--restart-every", type=int)
    arguments = parser.parse_args()
    for transport in "shared_memory", "network":
        seconds, gains = run(transport, arguments.updates, arguments.restart_every)
        tenth = len(seconds) // 10
        early, late = median(seconds[tenth : 2 * tenth]), median(seconds[-tenth:])
        print(f"{transport}: {1000 * early:.2f} ms in the second tenth, and {1000 * late:.2f} ms in the last")
        print(f"{transport}: gained {gains}")


if __name__ == "__main__":
    main()
