"""After each update, every rank of the real vLLM equals a fresh load of the same checkpoint, bit for bit."""

import vllm_ranks  # noqa: F401

# isort: split
import pkgutil

import pytest
import tomllib
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import reshard
from checkpoints import DATA, FAMILIES, MODELS, Files, variant, versions
from jobs import Job, assert_same_bits, free_address, run
from reshard._engines import TracedSink
from reshard.vllm._adapter import adapter_for
from vllm_ranks import OPTIONS, configure, converted, fresh_load, tensors_of, update_twice, workers


@pytest.mark.parametrize(
    ("family", "grid"),
    [*((family, {"tp": 2}) for family in FAMILIES), ("deepseek_v3", {"tp": 2, "dp": 2, "ep": True})],
    ids=str,
)
def test_every_family_loads_what_convert_writes_and_is_updated(family, grid, tmp_path, address):
    folders = versions(MODELS / family, tmp_path)
    shards, compare = converted(folders[0], tmp_path / "shards", **grid)
    load_format = "dummy" if "dp" in grid else "sharded_state"
    assert not update_twice(folders, address, prepare=compare, start=shards, load_format=load_format, **grid).fallbacks


def test_kimi_k2(tmp_path, address):
    folders = versions(MODELS / "deepseek_v3", tmp_path, model_type="kimi_k2", n_group=1)
    assert update_twice(folders, address, tp=2, ep=True).fallbacks == {}


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("qwen3_moe", {"tp": 4, "ep": True}),
        ("mixtral", {"tp": 2, "pp": 2, "load_format": "dummy"}),
        ("qwen2", {"pp": 2}),
    ],
    ids=[
        "uneven experts, repeated KV heads",
        "stages, from dummy weights",
        "a head tied across stages",
    ],
)
def test_other_parallelism(family, arguments, tmp_path, address):
    assert update_twice(versions(MODELS / family, tmp_path), address, **arguments).fallbacks == {}


def test_through_the_loader_in_stages(tmp_path, address):
    update_twice(versions(MODELS / "mixtral", tmp_path), address, {"level": 2}, {"check": True}, pp=2)


def test_a_check_with_experts_apart(tmp_path, address):
    """tests/stacks/vllm_workers has this model at level 2."""
    update_twice(versions(MODELS / "deepseek_v3", tmp_path), address, {"check": True}, tp=2, ep=True)


def test_what_cannot_be_traced_falls_back(tmp_path, address):
    """vLLM loads a Mamba mixer's A_log as -exp(A_log)."""
    sizes = {"hidden_size": 16, "state_size": 4, "num_heads": 4, "head_dim": 8, "n_groups": 2}
    config = transformers.Mamba2Config(vocab_size=67, num_hidden_layers=2, **sizes)
    transformers.Mamba2ForCausalLM(config).bfloat16().save_pretrained(tmp_path / "mamba")
    report = update_twice(versions(tmp_path / "mamba", tmp_path), address, tp=2)
    reason = "the loader computes with it (exp)"
    assert report.fallbacks == {f"backbone.layers.{layer}.mixer.A_log": reason for layer in (0, 1)}


def test_fp8_that_vllm_makes_while_loading(tmp_path, address):
    folders = versions(MODELS / "qwen3", tmp_path)
    report = update_twice(folders, address, {"level": 2}, {}, prepare=assert_has_fp8, tp=2, quantization="fp8")
    assert report.fallbacks == {}


def test_a_checkpoint_in_block_fp8(tmp_path, address):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=67, num_hidden_layers=1, max_position_embeddings=64, **sizes)
    plain = tmp_path / "plain"
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(plain)
    tensors = load_file(plain / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.ones([size // 128 for size in tensors[name].shape])
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    save_file(tensors, plain / "model.safetensors")
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folders = versions(plain, tmp_path, quantization_config=fp8)
    assert update_twice(folders, address, prepare=assert_has_fp8, tp=2).fallbacks == {}


class Allocations(TorchDispatchMode):
    """Adds up the memory of every tensor that an operator makes."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            tensors = [one for one in tree_leaves(values) if isinstance(one, torch.Tensor) and not one.is_meta]
            return {tensor.untyped_storage() for tensor in tensors}

        result = func(*args, **kwargs or {})
        self.total += sum(storage.nbytes() for storage in storages(result) - storages([args, kwargs]))
        return result


@pytest.mark.parametrize(("family", "arguments"), [("qwen3_moe", {}), ("qwen3", {"quantization": "fp8"})])
def test_tracing_allocates_no_weights(family, arguments):
    tensors = load_file(MODELS / family / "model.safetensors")
    offer = reshard.Offer({name: reshard.TensorInfo(tuple(one.shape), one.dtype) for name, one in tensors.items()})

    def engine(worker):
        sink = TracedSink(adapter_for(worker))
        with Allocations() as allocations:
            buffers = sink.describe(offer)
        assert {piece.name for buffer in buffers for piece in buffer.pieces} == tensors.keys()
        assert allocations.total < sum(tensor.nbytes for tensor in tensors.values()) / 100

    run(workers(configure(MODELS / family, **arguments), engine))


def assert_has_fp8(worker):
    assert torch.float8_e4m3fn in {parameter.dtype for parameter in worker.model_runner.get_model().parameters()}


def gpt_oss():
    config = transformers.GptOssConfig(
        vocab_size=67,
        hidden_size=32,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        num_local_experts=4,
        num_experts_per_tok=2,
        max_position_embeddings=64,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 32,
        },
    )
    model = transformers.GptOssForCausalLM(config)
    return model, list(model.model.layers)


def qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    sizes = {"hidden_size": 32, "intermediate_size": 24}
    config = transformers.Qwen2_5_VLConfig(
        text_config=sizes
        | {
            "vocab_size": 67,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 64,
            "rope_parameters": rope,
            "bos_token_id": 0,
            "eos_token_id": 1,
        },
        vision_config=sizes
        | {"depth": 2, "num_heads": 4, "out_hidden_size": 32, "patch_size": 4, "fullatt_block_indexes": [1]},
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return model, [*model.model.visual.blocks, *model.model.language_model.layers]


def qwen_vl_moe():
    dense = qwen_vl()[0].config
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}
    experts["norm_topk_prob"] = True
    kept = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    kept += ["num_key_value_heads", "max_position_embeddings", "rope_parameters"]
    vision = {"hidden_size": 32, "intermediate_size": 24, "depth": 2, "num_heads": 4, "out_hidden_size": 32}
    config = transformers.Qwen3VLMoeConfig(
        text_config={key: getattr(dense.text_config, key) for key in kept} | experts,
        vision_config=vision | {"patch_size": 4, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    )
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    return model, [*model.model.visual.blocks, *model.model.language_model.layers]


def save_as_on_the_hub(model, folder):
    state = model.state_dict()
    if model.config.model_type == "qwen3_vl_moe":
        state |= {name: tensor.mT.contiguous() for name, tensor in state.items() if ".experts." in name}
    model.save_pretrained(folder, state_dict=state, save_original_format=model.config.model_type != "qwen3_vl_moe")


@pytest.mark.parametrize("build", [gpt_oss, qwen_vl, qwen_vl_moe])
def test_from_fsdp_to_models_that_are_in_no_table(build, tmp_path, address):
    folders = [tmp_path / str(version) for version in range(3)]
    save_as_on_the_hub(build()[0].bfloat16(), folders[0])

    def train(rank):
        model, layers = build()
        for module in (*layers, model):
            fully_shard(module)
        reports = []
        with reshard.Sender(model, address, options=OPTIONS) as sender:
            for version in (1, 2):
                torch.manual_seed(3 * version + rank)
                for parameter in model.parameters():
                    parameter.data.to_local().normal_()
                state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
                whole = build()[0]
                whole.load_state_dict(state)
                save_as_on_the_hub(whole, folders[version])
                reports.append(sender.send(version))
        return reports

    assert update_twice(folders, address, trainer=Job(train, 3), tp=2).fallbacks == {}


def test_vllm_finds_the_backend_by_the_entry_point_of_the_wheel():
    project = tomllib.loads((DATA.parents[1] / "pyproject.toml").read_text())["project"]

    def engine(worker):
        assert type(worker.weight_transfer_engine).__module__.startswith("reshard.")

    for _ in range(2):  # vLLM may load its plug-ins again.
        pkgutil.resolve_name(project["entry-points"]["vllm.general_plugins"]["reshard"])()
    run(workers(configure(MODELS / "qwen3", extension="", weight_transfer_config={"backend": "reshard"}), engine))


def test_a_trainer_that_does_not_match_is_refused_by_name(tmp_path):
    expert, norm = "model.layers.1.block_sparse_moe.experts.2.w3.weight", "model.norm.weight"
    original = MODELS / "mixtral"
    out, key, value = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "okv")
    wide = variant(original, tmp_path / "wide")
    tensors = load_file(original / "model.safetensors")
    save_file(tensors | {out: tensors[out].repeat(1, 2)}, wide / "model.safetensors")
    cases = [
        (wide, out),
        (variant(original, tmp_path / "kv", 1, [key, value]), r"loaded into model\.layers\.0\.self_attn\.qkv_proj"),
        (variant(original, tmp_path / "expert", 1, [expert]), r"loaded into model\.layers\.1\..*w13_weight\[2:3"),
        (variant(original, tmp_path / "norm", 1, [norm]), r"loaded into model\.norm\.weight"),
        (MODELS / "llama", r"the engine's loader rejects lm_head\.weight of shape \[157, 32\]"),
    ]
    trials = [(level, *case, free_address()) for level in (2, 3) for case in cases]

    def train(rank):
        for _, folder, message, address in trials:
            with (
                reshard.Sender(Files([folder]), address, options=OPTIONS) as sender,
                pytest.raises(reshard.InputError, match=message),
            ):
                sender.send(0)

    def engine(worker):
        for level, _, message, address in trials:
            with pytest.raises(reshard.InputError, match=message):
                worker.reshard_receive(address, level=level, timeout=60)
        assert_same_bits(tensors_of(worker.model_runner.get_model()), tensors_of(fresh_load(worker, original)))

    run(Job(train, distributed=False), workers(configure(original, tp=2), engine))
