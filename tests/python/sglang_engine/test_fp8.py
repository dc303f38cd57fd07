"""An SGLang in block FP8 is updated from fp32, and ends up as if it had loaded a checkpoint quantised in PyTorch."""

import pytest
import torch
import torch.distributed as dist
from sglang.srt.layers.quantization import fp8

import launching
import reshard
from checkpoints import Trainer, assert_serves
from jobs import Job, run
from quantised import versions
from reshard.sglang import LOADER, Updater
from updating import NORM, server, update


@pytest.mark.parametrize(("family", "power_of_two"), [("qwen3_moe", False), ("deepseek_v3", True)])
def test_a_trainer_in_fp32(family, power_of_two, tmp_path):
    masters, wanted = versions(family, tmp_path, power_of_two)

    def train(rank):
        some = reshard.Options(only=[NORM])
        for level in (1, 2):
            with pytest.raises(reshard.InputError, match=r"repack its weights for quantization.*`only` leaves out"):
                update(level, wanted[1], server(running), 1, options=some)
        assert running.requests() == []
        dist.barrier()
        with Updater(Trainer(masters), server(running)) as updater:
            for version in (1, 2):
                assert not updater.update(version).fallbacks
                assert_serves(running, wanted[version])

    def before():
        fp8._is_cpu = False  # Its last step on a CPU needs AMX. That on a GPU is plain PyTorch.

    with launching.server(wanted[0], tp_size=2, custom_weight_loader=[LOADER], before=before) as running:
        assert running.tensors()[0]["model.layers.0.self_attn.o_proj.weight"].dtype == torch.float8_e4m3fn
        run(Job(train, 3))
