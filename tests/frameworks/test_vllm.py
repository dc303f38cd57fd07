"""The real vLLM's `sharded_state` loader takes what reshard writes, and ends up as its default loader does."""

from functools import partial

import vllm_platform  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from vllm.config import CacheConfig, LoadConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model, set_default_torch_dtype
from vllm.model_executor.models import ModelRegistry
from world import run_ranks

from support import CHECKPOINTS, MODELS, ProgramTest, read_config


def configure(folder, tp, ep):
    """As `vllm serve folder --load-format sharded_state` does. The config is taken as it is."""
    (architecture,) = read_config(folder)["architectures"]
    # A class that is registered by name gets imported in a subprocess, without our platform.
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    return VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True),
        load_config=LoadConfig(load_format="sharded_state"),
        parallel_config=ParallelConfig(
            tensor_parallel_size=tp, enable_expert_parallel=ep > 1, distributed_executor_backend="mp"
        ),
        cache_config=CacheConfig(swap_space=0),
    )


def load(model, config, load_config):
    """A rank's parameters, before the post-processing that repacks them for a device's kernels."""
    # The loader only warns about a tensor that is too small, but the NaN that it leaves equals nothing.
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    get_model_loader(load_config).load_weights(model, config.model_config)
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def compare_loaders(config, original):
    """Runs on each rank. Returns how many parameters it has, and the names of those that differ."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        initialize_model_parallel(tensor_model_parallel_size=size)
        model = initialize_model(config)
        ours = load(model, config, config.load_config)
        config.model_config.model = str(original)
        theirs = load(model, config, LoadConfig(use_tqdm_on_load=False))
    destroy_model_parallel()
    return len(theirs), [name for name in theirs if not torch.equal(ours[name], theirs[name])]


class VllmTest(ProgramTest):
    def assert_loads(self, source, model, tp, ep=1, words=("convert",)):
        self.reshard(*words, source, "--to", f"vllm:tp={tp},ep={ep},release=0.10", "-o", self.out, "--overwrite")
        config = configure(self.out, tp, ep)
        for parameters, different in run_ranks(tp, partial(compare_loaders, config, MODELS / model)):
            self.assertGreater(parameters, 0)
            self.assertEqual(different, [])
        return config.model_config

    def test_every_family(self):
        for model, tp, ep in (
            ("llama", 1, 1),
            ("llama", 4, 1),
            ("qwen2", 2, 1),
            ("qwen3", 2, 1),
            ("qwen3_moe", 2, 1),
            ("qwen3_moe", 4, 4),
            ("mixtral", 2, 1),
            ("mixtral", 2, 2),
            ("deepseek_v3", 2, 2),
            ("deepseek_v3_lite", 2, 1),
        ):
            with self.subTest(model=model, tp=tp, ep=ep):
                self.assert_loads(MODELS / model, model, tp, ep)

    def test_straight_from_a_trainers_checkpoint(self):
        for case in ("qwen2--fsdp2-s2-tp2", "mixtral--dcp-s3", "deepseek_v3_lite--megatron-tp2-te"):
            with self.subTest(case):
                self.assert_loads(CHECKPOINTS / case, case.partition("--")[0], tp=2)

    def test_the_output_of_a_live_update(self):
        self.assert_loads(MODELS / "qwen3", "qwen3", tp=2, words=("sync", "--from", "fsdp1:shard=3"))

    def test_the_engine_takes_the_type_that_was_written(self):
        config = self.assert_loads(MODELS / "llama", "llama", tp=2, words=("convert", "--dtype", "fp16"))
        self.assertEqual(config.dtype, torch.float16)

    def test_rotary_settings_from_transformers_5_reach_the_engine(self):
        rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500000.0}
        source = self.make_variant("source", "llama", config={"rope_parameters": rope})
        config = self.assert_loads(source, "llama", tp=1).hf_config
        self.assertEqual(config.rope_theta, 500000.0)
        self.assertEqual(config.rope_scaling, {"rope_type": "linear", "factor": 2.0})
