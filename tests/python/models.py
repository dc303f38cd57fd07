"""Tiny transformers models, training steps, and what the frameworks' own gathers give."""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

FOLDER = Path(__file__).parents[1] / "data" / "models"

# GPT-2 and Gemma are in no table of ours.
CONFIGS = {
    "gpt2": transformers.GPT2Config(vocab_size=101, n_positions=16, n_embd=20, n_layer=2, n_head=2),
    "gemma": transformers.GemmaConfig(
        vocab_size=102,
        hidden_size=20,
        intermediate_size=28,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=6,
    ),
    **{folder.name: transformers.AutoConfig.from_pretrained(folder) for folder in FOLDER.iterdir()},
}
# transformers cuts a head only if the ranks divide it.
CONFIGS["mixtral"].vocab_size = 68


def build(family, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        type(CONFIGS[family]).from_dict(CONFIGS[family].to_dict()), dtype=dtype, experts_implementation="eager"
    )
    model.config.use_cache = False
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.normal_(std=0.2)
    return model


# Imports each family's code before the forks.
for _family in CONFIGS:
    build(_family)


def layers_of(model):
    return model.transformer.h if hasattr(model, "transformer") else model.model.layers


def shard(model, **settings):
    for module in (*layers_of(model), model):
        fully_shard(module, **settings)
    return model


def tokens(seed):
    return torch.randint(50, (2, 8), generator=torch.Generator().manual_seed(seed))


def steps(model, count=3):
    """Yields each version after its optimizer step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for version in range(1, count + 1):
        model(tokens(version), labels=tokens(version)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield version


def gathered(model):
    """The trainer's weights, by PyTorch's own gather."""
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=dist.is_initialized()))
    return {name: tensor.detach().clone() for name, tensor in state.items()}


def held(model):
    """An engine's weights."""
    state = model.state_dict()
    return {name: (t.full_tensor() if isinstance(t, DTensor) else t).detach().clone() for name, t in state.items()}
