"""Has Megatron-Bridge build and fill models, and keeps their checkpoints and what each rank holds."""

import contextlib
import re
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from bridged import Parallel, Trainer  # Comes first, to adapt Megatron to the CPU.

# isort: split
import hub_models
import torch
from megatron.bridge import package_info
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import get_checkpoint_name

from common import CHECKPOINTS, Case, Summary, Tensors, fresh_folder, selected, summarize, write_recording
from world import run_ranks


def model_like(name: str, **changes: Any) -> hub_models.Model:
    """Its vocabulary needs no padding, as Bridge would not load it otherwise."""
    model = hub_models.MODELS[name]
    text = model.config.get("text_config", model.config) | dict(vocab_size=256) | changes
    config = model.config | dict(text_config=text) if "text_config" in model.config else text
    return model._replace(config=config, stacked=False)


MODELS = {name: model_like(name) for name in ("qwen3_5", "qwen3_5_moe", "gpt_oss")} | {
    "qwen3_next": model_like("qwen3_next", num_nextn_predict_layers=1, tie_word_embeddings=True),
    "nemotron_h": model_like("nemotron_h_latent"),
    # The spec has no place for the copies in its MTP layer.
    "glm4_moe_lite": model_like("glm4_moe_lite", num_nextn_predict_layers=0)._replace(publish=None),
}

# Each is recorded. The value is the format in which it is saved too.
CASES = {
    Case("qwen3_5", "megatron-dist-tp2-pp2", "megatron:tp=2,pp=2,mtp=1,hybrid=1"): "torch_dist",
    Case("qwen3_5_moe", "megatron-tp2-ep2-etp1", "megatron:tp=2,ep=2,etp=1,mtp=1,hybrid=1"): None,
    Case("qwen3_next", "megatron-tp2-pp2-etp2", "megatron:tp=2,pp=2,etp=2,mtp=1"): "torch",
    Case("nemotron_h", "megatron-tp2-pp2-ep2-etp1", "megatron:tp=2,pp=2,ep=2,etp=1,mtp=1"): "torch",
    Case("gpt_oss", "megatron-dist-tp2-ep2-etp1", "megatron:tp=2,ep=2,etp=1"): "torch_dist",
    Case("glm4_moe_lite", "megatron-dp2-ep2", "megatron:dp=2,ep=2"): None,
}

# The spec has a module for each norm, convolution and expert, where TransformerEngine's layers have parameters.
LOCAL_NAMES = {
    r"self_attention\.(linear_qkv|in_proj)\.layer_norm_": "input_layernorm.",
    r"mixer\.in_proj\.layer_norm_": "norm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"linear_(q|kv)_up_proj\.layer_norm_": r"\1_layernorm.",
    r"conv1d_": "conv1d.",
    r"experts\.(linear_fc\d\.(?:weight|bias))(\d+)": r"experts.local_experts.\2.\1",
}


def local_state(model: Any) -> Tensors:
    state = {}
    for name, tensor in model.state_dict().items():
        for pattern, local in LOCAL_NAMES.items():
            name = re.sub(pattern, local, name)
        if "_extra_state" not in name and tensor is not None and tensor.numel():
            state[name] = tensor
    return state


def save_ranks(models: list[Any], out: Path) -> None:
    """Bridge does not write Megatron's `torch` format, so this does, with the model's settings for arguments."""
    settings = {name: value for name, value in vars(models[0].config).items() if isinstance(value, int)}
    settings["untie_embeddings_and_output_weights"] = not models[0].share_embeddings_and_output_weights
    names = ["model"] if len(models) == 1 else [f"model{index}" for index in range(len(models))]
    state = {name: model.state_dict_for_save_checkpoint() for name, model in zip(names, models, strict=True)}
    path = Path(get_checkpoint_name(out, 1))
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state | dict(args=Namespace(**settings), iteration=1), path)
    (out / "latest_checkpointed_iteration.txt").write_text("1")


def run_rank(case: Case) -> Summary:
    with contextlib.chdir(CHECKPOINTS):  # Bridge saves the paths that it is given.
        parallel = Parallel(**{key: case.size(key) for key in ("tp", "pp", "ep", "etp")})
        trainer = Trainer(f"{case.model}--safetensors", parallel)
        (model,) = unwrap_model(trainer.chunks)
        state = local_state(model)
        if getattr(model, "mtp_process", False) and model.share_embeddings_and_output_weights:
            state.pop("output_layer.weight").zero_()  # Nothing uses it, so after training it is not the embedding.
        if CASES[case] == "torch":
            save_ranks([model], Path(str(case)))
        elif CASES[case]:
            trainer.save(str(case))
    return summarize(state)


def main() -> None:
    for case in selected(list(CASES)):
        hub = fresh_folder(f"{case.model}--safetensors")
        hub_models.write(MODELS[case.model], hub)
        (hub / "generation_config.json").unlink(missing_ok=True)
        if CASES[case]:
            shutil.copy(hub / "config.json", fresh_folder(str(case)))
        ranks = run_ranks(case.size("tp") * case.size("pp") * case.size("dp"), partial(run_rank, case))
        write_recording(case, f"megatron-bridge {package_info.__version__}, torch {torch.__version__}", ranks)


if __name__ == "__main__":
    main()
