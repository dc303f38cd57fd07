"""What SGLang makes from its weights as it loads them, and releases that we do not know."""

import pytest
import sglang
import torch
import transformers
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.models.qwen3 import Qwen3ForCausalLM

import launching
import reshard
from checkpoints import Trainer, assert_serves, read, versions
from jobs import Job, run
from reshard.sglang import LOADER, Updater
from updating import NORM, UP, server, update


def qwen3_next(folder, seed):
    sizes = dict(vocab_size=128, hidden_size=32, intermediate_size=32, num_hidden_layers=2, max_position_embeddings=64)
    attention = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16, full_attention_interval=2)
    linear = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8)
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
    model = transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**sizes, **attention, **linear, **experts))
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.bfloat16().save_pretrained(folder)
    config = folder / "config.json"  # The hub's has this, and SGLang needs it.
    config.write_text(config.read_text().replace("{", '{"full_attention_interval": 2,', 1))
    return folder


def test_the_gains_of_qwen3_nexts_norms_follow_their_weights_at_the_same_address(tmp_path):
    folders = [qwen3_next(tmp_path / str(version), version) for version in range(3)]

    def train(rank):
        with Updater(Trainer(folders), server(running), check=True) as updater:
            for version in (1, 2):
                report = updater.update(version)
                assert report.level == 3 and NORM in report.fallbacks
                assert sum(read(folders[0])[name].nbytes for name in report.fallbacks) < 4096
                assert_serves(running, folders[version])
            assert not updater.audit().skipped

    arguments = dict(tp_size=2, custom_weight_loader=[LOADER], load_format="dummy")
    with launching.server(folders[0], cpu_padding=True, **arguments) as running:  # On a CPU, this model needs that.
        addresses = running.addresses()
        run(Job(train, 2))
        assert running.addresses() == addresses
        for tensors in running.tensors():
            assert torch.equal(tensors["model.norm.gemma_weight"], read(folders[2])[NORM] + 1)


def test_unquantized_experts_that_are_cut_into_blocks(tmp_path):
    folders = versions("qwen3_moe", tmp_path)

    def before():
        def in_blocks(method, layer):
            """In the place of FlashInfer's layout for TRT-LLM's kernels, which SGLang undoes only from 0.5.23."""
            for weight in layer.w13_weight, layer.w2_weight:
                blocks = weight.data.flip(1).unflatten(2, (-1, 2)).transpose(1, 2).contiguous()
                weight.data = weight.data.view(blocks.shape).copy_(blocks)

        UnquantizedFusedMoEMethod.process_weights_after_loading = in_blocks

    def train(rank):
        with Updater(Trainer(folders), server(running), check=True) as updater:
            for version in (1, 2):
                assert not updater.update(version).fallbacks
                assert_serves(running, folders[version])

    with launching.server(folders[0], tp_size=2, custom_weight_loader=[LOADER], before=before) as running:
        assert running.tensors()[0]["model.layers.0.mlp.experts.w13_weight"].dim() == 4
        addresses = running.addresses()
        run(Job(train, 2))
        assert running.addresses() == addresses


def test_just_the_steps_that_the_loader_ends_with_are_run_and_once(folders):
    def before():
        load = Qwen3ForCausalLM.load_weights

        def load_weights(model, weights):
            load(model, weights)
            model.model.post_load_weights()

        def derive(inner):
            inner.doubled = inner.norm.weight.data.mul_(2).clone()

        # As in a multimodal model, whose own step does not pass on to its language model's.
        Qwen3ForCausalLM.load_weights, Qwen3ForCausalLM.post_load_weights = load_weights, lambda model: None
        sglang.srt.models.qwen3.Qwen3Model.post_load_weights = derive

    with launching.server(folders[0], custom_weight_loader=[LOADER], before=before) as running:
        run(Job(lambda rank: update(3, folders[1], server(running), 1)))
        assert torch.equal(running.tensors()[0]["model.doubled"], read(folders[1])[NORM] * 2)
        assert_serves(running, folders[1])


def test_a_later_release_is_checked_unasked(folders):
    def before():
        load = Qwen3ForCausalLM.load_weights
        misled = lambda name, tensor: -tensor if name == UP and not tensor.is_meta else tensor  # noqa: E731
        Qwen3ForCausalLM.load_weights = lambda model, weights: load(model, ((n, misled(n, t)) for n, t in weights))
        sglang.__version__ = "1.0.2"

    def train(rank):
        with pytest.raises(reshard.InputError, match=r"check failed.*layers\.3\.mlp\.gate_up_proj"):
            update(3, folders[1], server(running), 1)

    with launching.server(folders[0], custom_weight_loader=[LOADER], before=before) as running:
        run(Job(train))


def test_a_private_name_that_has_gone_leads_to_level_2_with_a_warning(folders, caplog):
    def before():
        del weight_updater._direct_weight_update_error

    def train(rank):
        assert update(None, folders[1], server(running), 1).level == 2
        assert "_direct_weight_update_error" in caplog.text

    with launching.server(folders[0], custom_weight_loader=[LOADER], before=before) as running:
        run(Job(train))
        assert_serves(running, folders[1])
