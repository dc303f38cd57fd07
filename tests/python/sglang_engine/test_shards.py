"""Level 3 where no table helps: models that reshard does not know, repacked layers and loaders that compute."""

import pytest
import torch
import transformers
from sglang.srt.layers.quantization import fp8
from sglang.srt.models.deepseek_v2 import DeepseekV3ForCausalLM
from sglang.srt.models.qwen3 import Qwen3ForCausalLM
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import GptOssForCausalLM, Qwen2_5_VLForConditionalGeneration

import launching
import reshard
from checkpoints import Trainer, assert_serves, read, versions
from jobs import Job, run
from launching import ADMIN_KEY, API_KEY
from reshard.sglang import LOADER, Server, Updater, update_weights

TEXT = dict(vocab_size=150, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
TEXT |= dict(max_position_embeddings=64, bos_token_id=1, eos_token_id=2)


def server(running):
    return Server(running.url, api_key=API_KEY, admin_api_key=ADMIN_KEY)


def gpt_oss():
    sizes = dict(intermediate_size=24, head_dim=8, num_local_experts=4, num_experts_per_tok=2, sliding_window=8)
    return GptOssForCausalLM(transformers.GptOssConfig(**TEXT, **sizes))


def qwen_vl():
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
    vision = dict(depth=2, hidden_size=16, intermediate_size=24, num_heads=2, out_hidden_size=32, patch_size=2)
    text = TEXT | dict(intermediate_size=48, rope_parameters=rope)
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision | dict(fullatt_block_indexes=[1]))
    return Qwen2_5_VLForConditionalGeneration(config)


@pytest.mark.parametrize("build", [gpt_oss, qwen_vl])
def test_fsdp_trains_a_model_that_is_in_no_table(build, tmp_path):
    def save(state, folder):
        model = build()
        model.load_state_dict(state)
        model.save_pretrained(folder)  # In fp32, as SGLang holds gpt-oss's expert biases.

    def train(rank):
        torch.manual_seed(0)
        model = build()
        for module in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
            fully_shard(module)
        fully_shard(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for level, steps in ((3, (1, 2)), (2, (3,))):
            with Updater(model, server(running), level=level, check=True) as updater:
                for version in steps:
                    for parameter in model.parameters():  # These reach the vision tower and idle experts too.
                        parameter.grad = torch.zeros_like(parameter)
                        parameter.grad.to_local().normal_(rank)
                    optimizer.step()
                    report = updater.update(version)
                    assert (report.level, report.checked, dict(report.fallbacks)) == (level, version == 1, {})
                    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
                    if rank == 0:
                        save(state, tmp_path / str(version))
                    assert_serves(running, tmp_path / str(version))

    run(Job(lambda rank: save(build().state_dict(), tmp_path / "0")))
    arguments = dict(tp_size=2, custom_weight_loader=[LOADER], load_format="dummy", dtype="bfloat16")
    with launching.server(tmp_path / "0", attention_backend="intel_amx", **arguments) as running:
        run(Job(train, 2))


def test_fp8_layers_are_repacked_once_into_the_same_memory(tmp_path):
    """SGLang quantizes and transposes them after loading, and cuts MLA's matrices from kv_b_proj before that."""
    folders = versions("deepseek_v3", tmp_path)

    def train(rank):
        for validate in (True, False):
            with pytest.raises(reshard.InputError, match="quantized its weights to fp8 after loading them"):
                Updater(Trainer(folders), server(running), level=2, validate=validate)
            with pytest.raises(reshard.InputError, match="quantized its weights to fp8 after loading them"):
                update_weights(read(folders[1]).items(), server(running), 1, validate=validate)
        with pytest.raises(reshard.InputError, match=r"no readable config\.json"):
            Updater(Trainer(folders), server(running), level=2, validate=False, checkpoint=tmp_path)
        with pytest.raises(reshard.InputError, match="extra"):
            Updater(Trainer([read(folders[1]) | {"extra": torch.ones(2)}]), server(running)).update(0)
        with pytest.raises(reshard.InputError):  # This one fails before SGLang's ranks hear of it.
            Updater(object(), server(running)).update(0)
        assert_serves(running, folders[0])
        with Updater(Trainer(folders), server(running), check=True) as updater:
            for version in (1, 2):
                assert not updater.update(version).fallbacks
                assert_serves(running, folders[version])
        with Updater(Trainer(folders), server(running), staged=True) as updater:
            updater.update(1)
            assert "model.layers.0.self_attn.kv_b_proj.weight" in updater.audit().skipped
            assert_serves(running, folders[1])

    def before():
        fp8._is_cpu = False  # Its last step on a CPU needs AMX. That on a GPU is plain PyTorch.
        fp8.scaled_fp8_quant = fp8.input_to_float8  # For a compiled kernel that does the same.

    with launching.server(
        folders[0], tp_size=2, custom_weight_loader=[LOADER], quantization="fp8", before=before
    ) as running:
        assert running.tensors()[0]["model.layers.0.self_attn.kv_b_proj.weight"].dtype == torch.float8_e4m3fn
        addresses = running.addresses()
        run(Job(train, 2))
        assert running.addresses() == addresses


def test_the_padding_of_sglangs_cpu_edition_is_learnt_and_derived_state_is_rebuilt_once(tmp_path):
    folders = versions("deepseek_v3", tmp_path)
    log = tmp_path / "log"

    def before():
        derive = DeepseekV3ForCausalLM.post_load_weights

        def noted(*arguments, **keywords):
            with log.open("a") as file:
                file.write(".")
            derive(*arguments, **keywords)

        DeepseekV3ForCausalLM.post_load_weights = noted

    def train(rank):
        with Updater(Trainer(folders), server(running)) as updater:
            for version in (1, 2):
                log.write_text("")
                updater.update(version)
                assert log.read_text() == "." * running.ranks
                assert_serves(running, folders[version])

    with launching.server(
        folders[0], tp_size=2, custom_weight_loader=[LOADER], cpu_padding=True, before=before
    ) as running:
        assert running.tensors()[0]["model.layers.0.mlp.down_proj.weight"].shape == (26, 32)  # And not 44 / 2.
        run(Job(train))


def test_a_loader_that_computes_is_reported_and_one_that_misleads_fails_the_check(tmp_path):
    folders = versions("qwen3", tmp_path)
    norm, up, misleads = "model.norm.weight", "model.layers.1.mlp.up_proj.weight", tmp_path / "misleads"
    insists = tmp_path / "insists"

    def before():
        load = Qwen3ForCausalLM.load_weights

        def changed(name, tensor):
            if name == up and misleads.exists() and not tensor.is_meta:
                return -tensor
            return tensor + 1 if name == norm else tensor

        Qwen3ForCausalLM.load_weights = lambda model, weights: load(model, ((n, changed(n, t)) for n, t in weights))
        Qwen3ForCausalLM._direct_weight_update_error = property(lambda _: "it caches" if insists.exists() else None)

    def train(rank):
        with Updater(Trainer(folders), server(running)) as updater:
            for version in (1, 2):
                report = updater.update(version)
                assert (report.level, list(report.fallbacks)) == (3, [norm])
                assert "add" in report.fallbacks[norm]
                assert_serves(running, folders[version])
        insists.touch()  # On its own loader for every tensor, which leaves nothing to compare.
        with Updater(Trainer(folders), server(running), check=True) as updater:
            report = updater.update(1)
            assert (report.level, report.checked, dict(report.fallbacks)) == (2, False, {"*": "it caches"})
            if rank == 0:
                insists.unlink()
            assert_serves(running, folders[1])
        misleads.touch()
        with pytest.raises(reshard.InputError, match=r"check failed.*layers\.1\.mlp\.gate_up_proj.*left paused"):
            Updater(Trainer(folders), server(running), check=True).update(1)

    with launching.server(folders[0], tp_size=2, custom_weight_loader=[LOADER], before=before) as running:
        run(Job(train, 2))
        assert running.version() == "incomplete"
