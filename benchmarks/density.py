"""Trains a real model at an RL learning rate, and reports how many bf16 values a step changes, and the bytes sent."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import reshard
from measure import print_head, print_row


class Step(NamedTuple):
    changed: int  # Counted by PyTorch.
    sent: int  # In bytes, by reshard.


def spread(trainer: torch.nn.Module) -> None:
    """Moves each master to a random place among those that round to its bf16 value, as long training would."""
    for master in trainer.parameters():
        bits = master.detach().view(torch.int32)
        bits += torch.randint_like(bits, -0x7FFF, 0x8000) * (master != 0)


@contextmanager
def joined(trainer: torch.nn.Module, engine: torch.nn.Module) -> Iterator[Callable[[int], int]]:
    """Gives a function that sends a version, and returns the bytes that it took."""
    options = reshard.Options(delta=True, transport="network")
    with reshard.Sender(trainer, "127.0.0.1:0", options=options) as sender, ThreadPoolExecutor(1) as thread:
        # On a thread of its own, the engine is a separate peer, and its bytes cross a socket.
        receiver = thread.submit(reshard.Receiver, engine, sender.address, options=options).result()

        def send(version: int) -> int:
            received = thread.submit(receiver.receive)
            sent = sender.send(version).bytes_sent
            received.result()
            return sent

        with receiver:
            yield send


def train(name: str, rate: float, batches: Sequence[torch.Tensor], spread_masters: bool) -> list[Step]:
    """The first step is the dense update before any training."""
    trainer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    engine = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if spread_masters:
        spread(trainer)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=rate, fused=True)
    masters = dict(trainer.named_parameters())
    rounded = {name: master.detach().bfloat16().view(torch.int16) for name, master in masters.items()}

    def count_changes(name: str) -> int:
        old, rounded[name] = rounded[name], masters[name].detach().bfloat16().view(torch.int16)
        if not torch.equal(engine.get_parameter(name).view(torch.int16), rounded[name]):
            sys.exit(f"The engine's {name} is not the trainer's.")
        return int(torch.count_nonzero(old != rounded[name]))

    with joined(trainer, engine) as send:
        steps = [Step(sum(master.numel() for master in masters.values()), send(0))]
        for version, batch in enumerate(batches, 1):
            trainer(batch, labels=batch, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            sent = send(version)
            steps.append(Step(sum(map(count_changes, masters)), sent))
    return steps


def print_steps(masters: str, steps: list[Step]) -> None:
    dense = steps[0]
    for first, end in pairwise([*(step for step in (1, 2, 9, 17) if step < len(steps)), len(steps)]):
        counts, sizes = zip(*steps[first:end], strict=True)
        changed, sent = statistics.mean(counts), statistics.mean(sizes)
        print_row(
            masters,
            f"{first} to {end - 1}" if end > first + 1 else str(first),
            "{:.2%} ({:.2%} to {:.2%})".format(*(n / dense.changed for n in (changed, min(counts), max(counts)))),
            f"{sent / 1e6:.2f} MB",
            f"{sent / max(changed, 1):.2f}",
            f"{dense.sent / sent:.0f}x",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rate", type=float, default=1e-6, help="AdamW's learning rate")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.tokens < 2:
        parser.error("it takes at least one step, of two tokens")
    disable_progress_bar()
    torch.manual_seed(0)

    # Python's language reference is prose that every interpreter has.
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids
    if tokens.numel() < arguments.steps * arguments.tokens:
        parser.error(f"the text has only {tokens.numel()} tokens")
    batches = tokens.split(arguments.tokens, dim=1)[: arguments.steps]

    print_head("Masters", "Steps", "Values changed (range)", "Sent", "Bytes a changed value", "Less than dense")
    for masters, spread_masters in ("As loaded", False), ("Spread", True):
        print_steps(masters, train(arguments.model, arguments.rate, batches, spread_masters))


if __name__ == "__main__":
    main()
