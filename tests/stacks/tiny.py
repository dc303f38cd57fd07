"""Small models with random weights, large enough for a stale one to show in the log-probabilities."""

import os

import torch
import transformers

SMOLLM2 = os.environ["SMOLLM2"]  # The folder of HuggingFaceTB/SmolLM2-135M-Instruct.

SHAPE = dict(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=1024,
    initializer_range=0.1,
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)


def save(folder, model_type, **settings):
    """Writes a model in fp32, with SmolLM2's tokenizer. Returns the folder's path."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **tokens, **SHAPE | settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
