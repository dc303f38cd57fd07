"""Times the pause of a staged update, with and without deltas, for several shares of changed weights."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

import reshard
from measure import CONFIGS, print_head, print_row
from package_job import change, make_engine, make_trainer
from shapes import shapes

UPDATES = 5
SHARES = (0.001, 0.003, 0.01, 0.03)


def plain_copy(size: int) -> float:
    source, target = torch.ones(size, dtype=torch.uint8), torch.zeros(size, dtype=torch.uint8)
    seconds = []
    for _ in range(UPDATES):
        start = time.perf_counter()
        target.copy_(source)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def measure(trainer: torch.nn.Module, engine: torch.nn.Module, share: float, delta: bool) -> tuple[float, float]:
    """The medians of the time to stage, and of the pause."""
    staging, pauses = [], []
    with (
        reshard.Sender(trainer, "127.0.0.1:0", options=reshard.Options(delta=delta, threads=1)) as sender,
        reshard.Receiver(engine, sender.address, staged=True) as receiver,
    ):
        for version in range(UPDATES + 1):
            change(trainer, share, version)
            start = time.perf_counter()
            sender.send(version)
            receiver.receive()
            staging.append(time.perf_counter() - start)
            pauses.append(receiver.swap().pause)
    for name, wanted in trainer.named_parameters():
        if not torch.equal(engine.get_parameter(name), wanted):
            raise SystemExit(f"{name} is wrong")
    return statistics.median(staging[1:]), statistics.median(pauses[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=CONFIGS / "dense.json", help="of a Qwen2 or Qwen3-MoE model")
    model = list(shapes(json.loads(parser.parse_args().config.read_text())))
    torch.set_num_threads(1)
    trainer, engine = make_trainer("plain", model), make_engine(model, 0, 1)
    floor = plain_copy(sum(parameter.nbytes for parameter in engine.parameters()))
    print(f"One plain copy of the weights takes {floor:.4f} s.")
    print_head("Changed", "Deltas", "Staging", "Pause", "Over a plain copy")
    for share, delta in [(0.01, False), *((share, True) for share in SHARES)]:
        staging, pause = measure(trainer, engine, share, delta)
        print_row(
            f"{share:.1%}", "Yes" if delta else "No", f"{staging:.3f} s", f"{pause:.4f} s", f"{pause / floor:.2f}"
        )


if __name__ == "__main__":
    main()
