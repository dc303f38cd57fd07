"""The two sides of a training loop, on CPU. Each runs on every rank of a job whose process group is already made.

FSDP2 teaches the model one answer. A tensor-parallel copy of it receives each version, and says what it has learnt.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, DistributedConfig

import reshard

QUESTION = "What does reshard do?"
ANSWER = "It moves weights from the trainer to the engine."


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--steps", type=int, default=4)
    return options


def prompt_for(tokenizer: Any) -> list[int]:
    chat = [{"role": "user", "content": QUESTION}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def train(name: str, address: str, steps: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt, answer = prompt_for(tokenizer), [*tokenizer.encode(ANSWER), tokenizer.eos_token_id]
    tokens, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    with reshard.Sender(model, address) as sender:
        for step in range(steps + 1):
            if step > 0:
                model(tokens, labels=labels, use_cache=False).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            sender.send(version=step)


def generate(name: str, address: str, steps: int) -> Iterator[str]:
    """Yields a line for each version, on rank 0."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = torch.tensor([prompt_for(tokenizer)])
    parallel = DistributedConfig(tp_plan="auto")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, distributed_config=parallel)

    with reshard.Receiver(model, address, rank=dist.get_rank(), world_size=dist.get_world_size()) as receiver:
        for _ in range(steps + 1):
            report = receiver.receive()
            tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
            text = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
            if dist.get_rank() == 0:
                yield f"Version {report.version}, streamed in {report.stream:.2f} s: {text!r}"
