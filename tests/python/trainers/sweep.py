"""Checks that every causal and image-text architecture of transformers gets the hub's form, offline and live.

PYTHONPATH=adapters:tests/python python tests/python/trainers/sweep.py [CLASS...]

A tiny fp32 model is sharded by FSDP2, and then both saved as verl does and sent. What is expected comes from
transformers alone: `save_pretrained` gives the names and the values, and `from_pretrained` says what stays in fp32.
"""

import argparse
import gc
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import reshard
import shrinking
from jobs import PROGRAM, Job, run

RANKS = 2
# transformers narrows these, but vLLM or SGLang holds them in fp32. By model_type, and "" for all.
WIDE_IN_ENGINES = {
    "": r"(e_score_correction_bias|expert_bias|router_bias|A_log)$",
    "deepseek_v32": r"\.k_norm\.",
    "glm5_next": r"\.hc_(attn|ffn)_",
    "glm_moe_dsa": r"\.k_norm\.",
    "hy_v3": r"\.router\.gate\.",
    "inkling_mm_model": r"\.gate\.(bias|global_scale)",
    "kimi_linear": r"dt_bias|_conv1d",
    "minimax_m2": r"\.gate\.weight",
    "minimax_m3_vl": r"\.gate\.weight",
    "step3p7": r"\.gate\.weight",
}
NOT_SHRUNK = {
    "FastVlmForConditionalGeneration": "its tower is timm's",
    "Gemma3nForConditionalGeneration": "its tower is timm's",
    "PerceptionLMForConditionalGeneration": "its tower is timm's",
    "VisionEncoderDecoderModel": "it joins any two models, and has no default",
}


def program(*arguments):
    done = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise (reshard.InputError if done.returncode == 2 else RuntimeError)(
            f"{done.returncode}: {done.stderr}{done.stdout}"
        )
    return done.stdout


def converted(folder, *flags):
    with tempfile.TemporaryDirectory() as output:
        program("convert", folder, "--to", "hf", "-o", f"{output}/hf", *flags)
        return load_file(f"{output}/hf/model.safetensors")


def digest_of(folder):
    return json.loads(program("inspect", folder, "--digest", "--json"))["digest"]


def require_same(got, wanted):
    extra, missing = sorted(got.keys() - wanted.keys()), sorted(wanted.keys() - got.keys())
    assert not extra and not missing, f"it has {extra[:2]} ({len(extra)}), not {missing[:2]} ({len(missing)})"
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype, f"it has {name} in {got[name].dtype}, not {tensor.dtype}"
        assert torch.equal(got[name], tensor), f"it has other values in {name}"


def save_and_send(model, folder):
    """Returns what a receiver gets and its digest, or else the error."""

    def trainer(rank):
        fully_shard(model, ignored_params={one for one in model.parameters() if not one.dim()})
        torch.save(model.state_dict(), folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
        try:
            with reshard.Sender(model, "127.0.0.1:0") as sender:
                receiver = reshard.TensorReceiver(sender.address) if rank == 0 else None
                sending = sender.send(1, blocking=False)
                groups = receiver.receive() if receiver else ()
                return {
                    name: tensor.numpy().copy() for group in groups for name, tensor in group
                }, sending.result().digest
        except reshard.InputError as error:
            return error

    model.config.save_pretrained(folder)
    return run(Job(trainer, RANKS))[0][0]


def in_bf16(model, published, folder):
    """The published tensors, in the types that transformers gives them in a bf16 model."""
    loaded = type(model).from_pretrained(folder, dtype=torch.bfloat16).state_dict().values()
    # Values are random, so they tell the tensors apart whatever their names are.
    wide = torch.cat([torch.empty(0), *(one.flatten() for one in loaded if one.dtype == torch.float32)])
    return {
        name: one.bfloat16() if one.is_floating_point() and not torch.isin(one.flatten()[:4], wide).all() else one
        for name, one in published.items()
    }


def problems_of(model, folder):
    """Yields a "refused" or a "wrong" with its reason for each check that fails."""
    hub, saved = folder / "hub", folder / "saved"
    # A few models store rotary caches, which reshard leaves out as the docs say.
    published = {name: one for name, one in shrinking.save_as_published(model, hub).items() if "inv_freq" not in name}
    live = save_and_send(model, saved)

    def offline():
        require_same(converted(saved), published)

    def sent():
        if isinstance(live, Exception):
            raise live
        require_same({name: torch.from_numpy(one) for name, one in live[0].items()}, published)
        digests = live[1], digest_of(saved), digest_of(hub)
        assert len(set(digests)) == 1, f"the update, the save and the hub's form have the digests {digests}"

    def narrowed():
        patterns = [WIDE_IN_ENGINES[key] for key in ("", model.config.model_type) if key in WIDE_IN_ENGINES]
        wide = {name: one for name, one in published.items() if re.search("|".join(patterns), name)}
        require_same(converted(saved, "--dtype", "bf16"), in_bf16(model, published, hub) | wide)

    for check in offline, sent, narrowed:
        try:
            check()
        except reshard.InputError as error:
            yield "refused", f"{check.__name__}: {error}"
        except AssertionError as error:
            yield "wrong", f"{check.__name__}: {error}"


def outcome_of(name):
    """Returns "passed", "not shrunk", "refused" or "wrong", and the reasons."""
    if name in NOT_SHRUNK:
        return "not shrunk", [NOT_SHRUNK[name]]
    model = shrinking.build(name, shrinking.config_of(name), dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        problems = list(problems_of(model, Path(folder)))
    return max((kind for kind, _ in problems), default="passed"), [reason for _, reason in problems]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", default=shrinking.ARCHITECTURES)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in parser.parse_args().classes:
        gc.freeze()  # Or each rank would copy the pages that a collection touches.
        try:
            outcome, reasons = outcome_of(name)
        except Exception as error:
            outcome, reasons = "wrong", [f"{type(error).__name__}: {error}"]
        counts[outcome] += 1
        print(f"{name}: {outcome}", *reasons, sep="\n  ", flush=True)
    print(f"{counts.total()} in all:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return bool(counts["wrong"] or counts["refused"])


if __name__ == "__main__":
    sys.exit(main())
