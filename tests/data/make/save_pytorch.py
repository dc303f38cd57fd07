"""Writes `pytorch_model*.bin` checkpoints. Needs transformers 4, since version 5 no longer saves them."""

from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from common import CHECKPOINTS, MODELS, Tensors, fresh_folder


def save_model(source: Any, name: str, **options: Any) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    out = fresh_folder(name)
    model.save_pretrained(out, safe_serialization=False, **options)
    (out / "generation_config.json").unlink()


def odd_tensors() -> Tensors:
    """Views and types that a state dict may hold, though few do."""
    block = torch.arange(60, dtype=torch.float32).reshape(3, 4, 5)
    tagged = torch.arange(3, dtype=torch.int16)
    tagged.note = "an attribute of its own"  # type: ignore[attr-defined]
    return {
        "offset": block[1],
        "transposed": block[2].T,
        "stepped": block[:, ::2, 1:4],
        "expanded": torch.arange(4).expand(3, 4),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "one": torch.ones(1, dtype=torch.float16),
        "empty": torch.empty(0, 3),
        "mask": torch.tensor([True, False]),
        "fp8": block[0].to(torch.float8_e4m3fn)[1:],
        "parameter": torch.nn.Parameter(block[0, 0].bfloat16()),
        "tagged": tagged,
    }


def save_odd() -> None:
    tensors = odd_tensors()
    forms = ("safetensors", "bin", "bin-protocol5", "bin-legacy")
    folders = {form: fresh_folder(f"odd--{form}") for form in forms}
    for folder in folders.values():
        (folder / "config.json").write_text('{"model_type": "odd"}\n')
    dense = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(dense, folders["safetensors"] / "model.safetensors")
    state = tensors | {"absent": None, "layer._extra_state": b"notes"}
    torch.save(state, folders["bin"] / "pytorch_model.bin")
    torch.save(state, folders["bin-protocol5"] / "pytorch_model.bin", pickle_protocol=5)
    torch.save(
        {"one": tensors["one"]}, folders["bin-legacy"] / "pytorch_model.bin", _use_new_zipfile_serialization=False
    )


def main() -> None:
    save_model(MODELS / "mixtral", "mixtral--bin-indexed", max_shard_size="16KB")
    save_model(CHECKPOINTS / "gpt2--safetensors", "gpt2--bin")
    save_odd()


if __name__ == "__main__":
    main()
