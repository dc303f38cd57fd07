"""The tensors of a Qwen2 or Qwen3-MoE config."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class Shape(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    engine_axis: int | None = None  # What tensor parallelism cuts.


def shapes(config: dict[str, Any]) -> Iterator[Shape]:
    embedding = (config["vocab_size"], config["hidden_size"])
    yield Shape("model.embed_tokens.weight", embedding, 0)
    for layer in range(config["num_hidden_layers"]):
        for shape in (*_attention(config), *_mlp(config)):
            yield shape._replace(name=f"model.layers.{layer}.{shape.name}")
    yield Shape("model.norm.weight", embedding[1:])
    if not config["tie_word_embeddings"]:
        yield Shape("lm_head.weight", embedding, 0)


def _attention(config: dict[str, Any]) -> Iterator[Shape]:
    width, queries = config["hidden_size"], config["num_attention_heads"]
    per_head = config.get("head_dim", width // queries)
    heads = {"q": queries, "k": config["num_key_value_heads"], "v": config["num_key_value_heads"]}
    yield Shape("input_layernorm.weight", (width,))
    yield from (Shape(f"self_attn.{x}_proj.weight", (heads[x] * per_head, width), 0) for x in "qkv")
    if config["model_type"] == "qwen2":
        yield from (Shape(f"self_attn.{x}_proj.bias", (heads[x] * per_head,), 0) for x in "qkv")
    else:
        yield from (Shape(f"self_attn.{x}_norm.weight", (per_head,)) for x in "qk")
    yield Shape("self_attn.o_proj.weight", (width, queries * per_head), 1)


def _mlp(config: dict[str, Any]) -> Iterator[Shape]:
    width = config["hidden_size"]
    yield Shape("post_attention_layernorm.weight", (width,))
    prefixes, inner = ["mlp"], config["intermediate_size"]
    if "num_experts" in config:
        yield Shape("mlp.gate.weight", (config["num_experts"], width))
        prefixes, inner = [f"mlp.experts.{e}" for e in range(config["num_experts"])], config["moe_intermediate_size"]
    for prefix in prefixes:
        yield from (Shape(f"{prefix}.{x}_proj.weight", (inner, width), 0) for x in ("gate", "up"))
        yield Shape(f"{prefix}.down_proj.weight", (width, inner), 1)
