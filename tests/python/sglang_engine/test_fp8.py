"""An SGLang in block FP8 is updated from fp32, and ends up as if it had loaded a checkpoint quantised in PyTorch."""

import pytest
import torch
import torch.distributed as dist
from sglang.srt.layers.quantization import fp8

import launching
import reshard
import shrinking
from checkpoints import Trainer, assert_serves
from jobs import Job, run
from quantised import convert, versions
from reshard.sglang import LOADER, Updater
from updating import NORM, server, update


def as_on_a_gpu():
    fp8._is_cpu = False  # Its last step on a CPU needs AMX. That on a GPU is plain PyTorch.


@pytest.mark.parametrize(("family", "power_of_two"), [("qwen3_moe", False), ("deepseek_v3", True)])
def test_a_trainer_in_fp32(family, power_of_two, tmp_path):
    masters, wanted = versions(family, tmp_path, power_of_two)

    def train(rank):
        some = reshard.Options(only=[NORM])
        for level in (1, 2):
            with pytest.raises(reshard.InputError, match=r"repack its weights for quantization.*the update leaves out"):
                update(level, wanted[1], server(running), 1, options=some)
        assert running.requests() == []
        dist.barrier()
        with Updater(Trainer(masters), server(running)) as updater:
            for version in (1, 2):
                assert not updater.update(version).fallbacks
                assert_serves(running, wanted[version])

    with launching.server(wanted[0], tp_size=2, custom_weight_loader=[LOADER], before=as_on_a_gpu) as running:
        assert running.tensors()[0]["model.layers.0.self_attn.o_proj.weight"].dtype == torch.float8_e4m3fn
        run(Job(train, 3))


def test_a_converted_tower_is_not_taken_for_fp8(tmp_path):
    name = "Gemma3ForConditionalGeneration"
    text = dict(sliding_window=8, hidden_size=128, intermediate_size=128, head_dim=128)
    config = shrinking.config_of(name, text_config=text, vision_config=dict(vision_use_head=False))
    shrinking.save_as_published(shrinking.build(name, config), tmp_path / "wide")
    folder = convert(tmp_path / "wide", tmp_path / "narrow", "--dtype", "fp8-block")
    arguments = dict(enable_multimodal=True, attention_backend="torch_native", before=as_on_a_gpu)
    with launching.server(folder, **arguments) as running:
        narrow = [name for name, tensor in running.tensors()[0].items() if tensor.dtype == torch.float8_e4m3fn]
    assert {name.partition(".")[0] for name in narrow} == {"language_model"}
