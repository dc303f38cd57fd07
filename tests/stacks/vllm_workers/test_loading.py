"""After each update, every worker equals a fresh load by its own vLLM, bit for bit and at its old addresses."""

import vllm_ranks  # noqa: F401

# isort: split
import logging

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.model_loader import reload
from vllm.model_executor.models.qwen3 import Qwen3Attention, Qwen3ForCausalLM

import reshard
from checkpoints import MODELS, Files, variant, versions
from jobs import Job, assert_same_bits, run
from quantised import versions as quantised_versions
from vllm_ranks import OPTIONS, configure, follow, fresh_load, send, step, tensors_of, update_twice, workers


class Log(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize(("family", "ep"), [("qwen3", False), ("qwen3_moe", False), ("deepseek_v3", True)])
def test_from_a_dummy_start_and_from_sleep(family, ep, level, tmp_path, address):
    folders = versions(MODELS / family, tmp_path)
    assert update_twice(folders, address, {"level": level}, tp=2, ep=ep, load_format="dummy").fallbacks == {}


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_block_fp8_from_a_trainer_in_fp32(family, tmp_path, address):
    masters, wanted = quantised_versions(family, tmp_path, False)
    trainer = Job(lambda rank: send(Files(masters), address), distributed=False)
    assert update_twice(wanted, address, trainer=trainer).fallbacks == {}


def test_a_kernel_that_is_built_anew_keeps_its_constants_in_place(tmp_path, address, monkeypatch):
    """As CUTLASS's strides, whose addresses are in CUDA graphs."""
    _, folders = quantised_versions("qwen3_moe", tmp_path, False)
    build, made = FusedMoEExperts.__init__, []

    def build_with_strides(experts, *arguments, **options):
        build(experts, *arguments, **options)
        experts.strides = torch.full((4,), 7)
        made.append(experts)

    def engine(worker):
        first = [experts.strides for experts in made]
        worker.sleep(2)
        worker.wake_up()
        worker.reshard_receive(address, timeout=60)
        assert len(made) == 2 * len(first) > 0
        assert [experts.strides.data_ptr() for experts in made[len(first) :]] == [one.data_ptr() for one in first]
        assert all(one.tolist() == [7] * 4 for one in first)

    monkeypatch.setattr(FusedMoEExperts, "__init__", build_with_strides)
    trainer = Job(lambda rank: send(Files(folders), address, [1]), distributed=False)
    run(trainer, workers(configure(folders[0]), engine))


@pytest.mark.skipif(hasattr(reload, "start_reload"), reason="this release keeps its widened sinks up to date")
def test_sinks_that_a_kernel_has_widened(tmp_path, address, monkeypatch):
    """As FlashInfer does with gpt-oss's. That model cannot be loaded in BF16 by every release."""
    folders = versions(MODELS / "qwen3", tmp_path)
    tensors = load_file(folders[1] / "model.safetensors")
    sinks = {name.replace("o_proj.weight", "sinks"): one[0, :3] for name, one in tensors.items() if "o_proj" in name}
    save_file(tensors | {name: one.clone() for name, one in sinks.items()}, folders[1] / "model.safetensors")
    build = Qwen3Attention.__init__

    def build_with_sinks(layer, *arguments, **options):
        build(layer, *arguments, **options)
        layer.sinks = torch.nn.Parameter(torch.zeros(3), requires_grad=False)
        layer.attn.impl.sinks = layer.sinks.float()

    def engine(worker):
        worker.reshard_receive(address, timeout=60)
        modules = worker.model_runner.get_model().named_modules()
        widened = {f"{name}.sinks": one.attn.impl.sinks for name, one in modules if isinstance(one, Qwen3Attention)}
        assert_same_bits(widened, {name: one.float() for name, one in sinks.items()})

    monkeypatch.setattr(Qwen3Attention, "__init__", build_with_sinks)
    trainer = Job(lambda rank: send(Files([folders[1]] * 2), address, [1]), distributed=False)
    run(trainer, workers(configure(folders[0], load_format="dummy"), engine))


@pytest.mark.parametrize("settings", [{"level": 2}, {"check": True}], ids=["level 2", "checked"])
def test_a_good_update_from_wider_weights_causes_no_warning(settings, tmp_path, address):
    folders = versions(MODELS / "qwen3_moe", tmp_path)

    class Masters(Files):
        def _read(self, version):
            return [(name, tensor.float()) for name, tensor in super()._read(version)]

    def engine(worker):
        logging.getLogger("vllm").setLevel(logging.WARNING)
        for name in ("vllm", "reshard"):
            logging.getLogger(name).addHandler(log)
        worker.reshard_receive(address, timeout=60, **settings)
        assert log.lines == step(worker, "status").warnings == []
        assert_same_bits(tensors_of(worker.model_runner.get_model()), tensors_of(fresh_load(worker, folders[1])))

    log = Log()
    trainer = Job(lambda rank: send(Masters(folders), address, [1]), distributed=False)
    run(trainer, workers(configure(folders[0]), engine))


def test_a_release_that_we_do_not_know_is_checked_unasked(tmp_path, address, monkeypatch):
    folders = versions(MODELS / "qwen3", tmp_path)
    load = Qwen3ForCausalLM.load_weights

    def load_unlike_its_trace(model, weights):
        return load(model, ((name, one if one.is_meta else one.flip(0)) for name, one in weights))

    def train(rank):
        with pytest.raises(reshard.InputError, match="the check failed"):
            send(Files(folders), address)

    def engine(worker):
        with pytest.raises(reshard.InputError, match="the check failed"):
            worker.reshard_receive(address, timeout=60)

    monkeypatch.setattr(Qwen3ForCausalLM, "load_weights", load_unlike_its_trace)
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 99, 0))
    run(Job(train, distributed=False), workers(configure(folders[0]), engine))


def remove_a_function():
    """vLLM's own modules keep theirs, as they would after it was renamed."""
    del reload.sanitize.restore_layer_refs
    return "restore_layer_refs"


def rename_an_attribute():
    from reshard.vllm import _releases

    _releases._ATTRIBUTES["_as_it_was_called"] = _releases._ATTRIBUTES[_releases.REPACKED_FLAG]
    return "_as_it_was_called"


@pytest.mark.parametrize(("family", "change"), [("deepseek_v3", remove_a_function), ("qwen3", rename_an_attribute)])
def test_without_a_private_name_it_steps_down_to_level_2(family, change, tmp_path, address):
    folders = versions(MODELS / family, tmp_path)

    def engine(worker):
        name, reply = change(), step(worker, "status")
        assert reply.status.unsupported_reason is None and [name in warning for warning in reply.warnings] == [True]
        follow(worker, folders, lambda version: worker.reshard_receive(address, timeout=60))
        return name

    trainer = Job(lambda rank: send(Files(folders), address), distributed=False)
    (reports,), (name, _) = run(trainer, workers(configure(folders[0], tp=2, load_format="dummy"), engine))
    assert name in reports[-1].fallbacks["*"]


def test_after_stepping_down_a_missing_tensor_is_an_error_that_can_be_repaired(tmp_path, address):
    folders = versions(MODELS / "qwen3", tmp_path)
    lacking = variant(folders[1], tmp_path / "lacking", without=["model.norm.weight"])

    def train(rank):
        with pytest.raises(reshard.InputError, match=r"model\.norm\.weight"):
            send(Files([lacking] * 2), address)
        with reshard.Sender(Files(folders), address, options=OPTIONS) as sender:
            sender.send(2)

    def engine(worker):
        remove_a_function()
        with pytest.raises(reshard.InputError, match=r"model\.norm\.weight"):
            worker.reshard_receive(address, timeout=60)
        assert step(worker, "status").weights == "incomplete"
        worker.reshard_close()
        worker.reshard_receive(address, timeout=60)
        assert_same_bits(tensors_of(worker.model_runner.get_model()), tensors_of(fresh_load(worker, folders[2])))

    run(Job(train, distributed=False), workers(configure(folders[0]), engine))


def test_what_reshard_cannot_update_is_told_and_refused(address):
    def engine(worker):
        assert step(worker, "status").status.unsupported_reason is None
        for word, worker.vllm_config in configs.items():
            assert word in step(worker, "status").status.unsupported_reason
            with pytest.raises(reshard.InputError, match=word):
                worker.reshard_receive(address, timeout=60)

    # These need kernels or a peer to start, so only the config has them.
    arguments = {"LoRA": {"enable_lora": True}, "offloading": {"cpu_offload_gb": 1}, "model_share": {}}
    configs = {word: configure(MODELS / "qwen3", **given) for word, given in arguments.items()}
    configs["model_share"].load_config.load_format = "model_share"
    run(workers(configure(MODELS / "qwen3"), engine))


def test_after_stepping_down_a_weight_that_would_overflow_is_named(tmp_path, address):
    folders = versions(MODELS / "qwen3", tmp_path)
    tensors = load_file(folders[1] / "model.safetensors")
    tensors["model.norm.weight"] = torch.full(tensors["model.norm.weight"].shape, 3.4e38, dtype=torch.float32)
    large = variant(folders[1], tmp_path / "large")
    save_file(tensors, large / "model.safetensors")
    refused = r"model\.norm\.weight has the value 3\.4e\+38"

    def train(rank):
        with pytest.raises(reshard.InputError, match=refused):
            send(Files([large] * 2), address)

    def engine(worker):
        remove_a_function()
        with pytest.raises(reshard.InputError, match=refused):
            worker.reshard_receive(address, timeout=60)

    run(Job(train, distributed=False), workers(configure(folders[0], dtype="bfloat16"), engine))
