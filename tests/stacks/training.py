"""A real FSDP2 trainer, and the oracle for an engine that it updates: the log-probabilities of what that generates.

Run it with `jobs.run(jobs.Job(function, 2))`. Every rank makes a Trainer, and calls the same methods.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

PROMPT = list(range(100, 170))  # Longer than a block of the KV cache, so that a prefix cache has something to keep.
FRESH, STALE = 1e-3, 2e-2  # An fp32 engine is within the first of the trainer, and one step away is beyond the second.


class Sample(NamedTuple):
    """What an engine has generated."""

    prompt: list[int]
    tokens: list[int]
    log_probabilities: list[float]  # One for each of `tokens`.


def on_rank_0(function):
    """Calls it there, and returns its result on every rank."""
    box = [function() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


class Trainer:
    def __init__(self, folder, learning_rate=1e-3):
        self._folder = folder
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate)
        self.version = 0

    def step(self):
        """Changes every parameter. Returns the new version."""
        self.version += 1
        tokens = torch.randint(100, 1000, (1, 16), generator=torch.Generator().manual_seed(self.version))
        self.model(tokens, labels=tokens).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return self.version

    @torch.no_grad()
    def gaps(self, sample):
        """For each token, how far the engine's log-probability is from this model's."""
        assert sample.tokens, "the engine has generated nothing"
        tokens = torch.tensor([sample.prompt + sample.tokens[:-1]])
        logits = self.model(tokens, logits_to_keep=len(sample.tokens)).logits[0]
        self.model.reshard()
        own = logits.log_softmax(-1).gather(1, torch.tensor(sample.tokens)[:, None])[:, 0]
        return (own - torch.tensor(sample.log_probabilities)).abs()

    def assert_fresh(self, sample):
        assert (gaps := self.gaps(sample)).max() < FRESH, f"the engine does not follow the trainer: {gaps}"

    def assert_stale(self, sample):
        """The control, for an engine that has not had the last step's update."""
        assert (gaps := self.gaps(sample)).max() > STALE, f"a missed update would go unnoticed: {gaps}"

    def save(self, folder):
        """Writes a checkpoint by PyTorch's gather and transformers alone, for a fresh load. Returns its path."""
        whole = {name: tensor.full_tensor() for name, tensor in self.model.state_dict().items()}

        def write():
            shutil.copytree(self._folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
            plain = transformers.AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32)
            plain.load_state_dict(whole)
            plain.save_pretrained(folder)

        on_rank_0(write)
        return str(Path(folder))
