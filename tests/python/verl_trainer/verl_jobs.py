"""A verl job, from verl's own configuration: its workers, its checkpoint manager, and replicas of a real engine."""

import contextlib
import copy
import gc
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import rollouts
import verl_megatron_host
import verl_on_sglang

# isort: split
import hydra
import torch
import transformers
import verl
import yaml
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineWorker
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import reduce_metrics
from verl.utils.model import get_hf_auto_model_class
from verl.workers.engine_workers import ActorRolloutRefWorker

import actors
from jobs import assert_same_bits
from quantised import quantise_model

# Every trainer would otherwise import these for itself: verl looks through all of transformers' configs.
get_hf_auto_model_class(transformers.Qwen2Config(architectures=["Qwen2ForCausalLM"]))
FAMILIES = transformers.GraniteForCausalLM, transformers.Qwen2ForCausalLM, transformers.Qwen3MoeForCausalLM

# Composing takes a second, so it is done once.
with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
    DEFAULTS = {engine: hydra.compose("ppo_trainer", [f"model_engine={engine}"]) for engine in ("dp", "megatron")}

PLUG_IN = ["model.external_lib=reshard.verl", "+rollout.checkpoint_engine.engine_kwargs.reshard.timeout=60"]
STANDALONE = [
    "rollout.checkpoint_engine.backend=reshard",
    "rollout.checkpoint_engine.custom_backend_module=reshard.verl",
]
STOCK_VLLM = ["rollout.name=vllm"]
VLLM = [*STOCK_VLLM, "+rollout.engine_kwargs.vllm.worker_extension_cls=reshard.verl.vllm.WorkerExtension"]
STOCK_SGLANG = [
    "rollout.name=sglang",
    *(f"+rollout.engine_kwargs.sglang.{name}={key}" for name, key in verl_on_sglang.KEYS.items()),
]
SGLANG = [*STOCK_SGLANG, "+rollout.engine_kwargs.sglang.custom_weight_loader=[reshard.sglang.load_weights]"]
FSDP1 = ["actor.strategy=fsdp", "actor.fsdp_config.param_offload=true"]
FSDP2 = ["actor.strategy=fsdp2", "actor.fsdp_config.param_offload=true"]
MEGATRON = [
    "actor.strategy=megatron",
    "actor.megatron.param_offload=true",
    "actor.megatron.vanilla_mbridge=true",
    "+actor.megatron.override_transformer_config.use_cpu_initialization=true",
    "+actor.megatron.override_transformer_config.sequence_parallel=false",
]
AWAKE = "rollout.free_cache_engine=false"
SMALL = [
    "+model.load_tokenizer=false",
    "+model.override_config.attn_implementation=eager",
    "model.use_remove_padding=false",
    "model.enable_gradient_checkpointing=false",
    "actor.ppo_micro_batch_size_per_gpu=1",
    "actor.optim.lr=0.05",
    "actor.optim.total_training_steps=4",
    "rollout.log_prob_micro_batch_size_per_gpu=1",
]


def setting(name, value):
    return f"+rollout.checkpoint_engine.engine_kwargs.reshard.{name}={value}"


def configure(*overrides):
    """As on verl's command line, but relative to actor_rollout_ref. Only a key with a plus sign may be new."""
    config = copy.deepcopy(DEFAULTS["megatron" if MEGATRON[0] in overrides else "dp"]).actor_rollout_ref
    for key, _, value in (text.partition("=") for text in overrides):
        OmegaConf.update(config, key.lstrip("+"), yaml.safe_load(value), force_add=key[0] == "+")
    return config


def make_model(folder, family, **fields):
    sizes = dict(vocab_size=200, hidden_size=64, intermediate_size=96, num_hidden_layers=2, max_position_embeddings=64)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | fields)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def start_trainer(config, role):
    if config.actor.strategy == "megatron":
        verl_megatron_host.start()
    verl_on_sglang.give_the_key()
    worker = ActorRolloutRefWorker(config, role)
    worker.init_model()
    return worker


def start_helper(config, replica):
    verl_on_sglang.give_the_key()
    return CheckpointEngineWorker(omega_conf_to_dataclass(config.rollout), config.model, replica_rank=replica)


def train(worker):
    """Changes every weight. On leaving the mode, verl offloads them."""
    engine = worker.actor.engine
    with engine.train_mode():
        if isinstance(engine.module, list):  # Megatron's forward pass needs a GPU here.
            for parameter in (parameter for chunk in engine.module for parameter in chunk.parameters()):
                parameter.data.mul_(-1.25).add_(0.01)
        else:
            tokens = torch.arange(worker.rank, 200, 5)[None]
            with torch.autocast("cpu"):
                loss = engine.module(input_ids=tokens, labels=tokens).loss
            loss.backward()
            engine.optimizer_step()
            if engine.model_config.lora_rank:  # With few bits in the factors, their sums are exact in any order.
                for parameter in (one for one in engine.module.parameters() if one.requires_grad):
                    parameter.data.mul_(64).round_().div_(64)


def metrics_of_a_step(worker):
    """What verl's trainers log of one, but that it has no loss to work out."""
    data = tensordict_utils.get_tensordict({"row": torch.zeros(1)}, {"num_mini_batch": 1})
    output = tensordict_utils.get_tensordict({}, {"metrics": {"loss": 1.0}})
    with mock.patch.object(worker.actor, "train_batch", lambda _: output):
        output = worker.update_actor(data)
    return output is not None and reduce_metrics(tensordict_utils.get(output, "metrics"))


def save_gathered(worker, folder):
    """The oracle's input: what verl's own exporter gives, as a checkpoint."""
    engine = worker.actor.engine
    tensors = {name: tensor.detach().clone() for name, tensor in type(engine).get_per_tensor_param(engine)[0]}
    engine.to("cpu", optimizer=False, grad=False)
    if worker.rank == 0:
        save_file(tensors, folder / "model.safetensors")


async def counting(worker, **arguments):
    """Updates, and notes whether verl gathered the weights or loaded them back."""
    engine = sys.modules[type(worker.actor.engine).__module__]
    loader = "load_megatron_model_to_gpu" if "megatron" in engine.__name__ else "load_fsdp_model_to_gpu"
    with (
        mock.patch.object(engine, loader, wraps=getattr(engine, loader)) as loads,
        mock.patch("torch.distributed.tensor.DTensor.full_tensor", autospec=True, side_effect=FULL_TENSOR) as gathers,
    ):
        result = await worker.update_weights(**arguments)
    worker.exported = bool(loads.call_count + gathers.call_count)
    return result


FULL_TENSOR = torch.distributed.tensor.DTensor.full_tensor


class Trainers(actors.WorkerGroup):
    def update_weights(self, **arguments):
        return [worker.apply(counting, **arguments) for worker in self.workers]


class Job:
    def __init__(self, cluster, folder, config, ranks):
        self.cluster, self._folder, self._config = cluster, folder, config
        self._standalone = config.rollout.checkpoint_engine.backend != "naive"
        self._started = 0
        self.step = 0
        role = "actor" if self._standalone else "actor_rollout"
        self.trainers = Trainers(self._start_group("trainer", ranks, partial(start_trainer, config, role)))
        self.manager = CheckpointEngineManager(
            omega_conf_to_dataclass(config.rollout.checkpoint_engine), self.trainers, []
        )

    def add_replica(self, **arguments):
        rollout, index = self._config.rollout, self._started
        self._started += 1
        kind = {"sglang": rollouts.SglangReplica, "vllm": rollouts.VllmReplica}[rollout.name]
        replica = kind(self.cluster, index, self._folder, rollout, **arguments)
        replica.replica_rank = index
        if self._standalone:
            make = partial(start_helper, self._config, index)
            replica.workers = self._start_group(f"helper{index}", rollout.tensor_model_parallel_size, make)
        self.manager.add_replicas([replica])
        return replica

    def update(self, replicas=None):
        """Trains and updates. Returns the metrics. Colocated, `replicas` are those to put to sleep, if not all."""
        self.step += 1
        for replica in (replicas or self.manager.replicas) if not self._standalone else ():
            replica.sleep()
        self.trainers.apply(train)
        return self.manager.update_weights(self.step)

    def metrics_of_next_step(self):
        return next(filter(None, self.trainers.apply(metrics_of_a_step)))

    def exported(self):
        """Whether the last update loaded the weights back or gathered them."""
        return any(self.trainers.apply(getattr, "exported"))

    def save_checkpoint(self):
        folder = self._folder.parent / f"step{self.step}"
        shutil.copytree(self._folder, folder)
        self.trainers.apply(save_gathered, folder)
        if self._config.rollout.quantization:
            save_file(quantise_model(load_file(folder / "model.safetensors")), folder / "model.safetensors")
        assert (folder / "model.safetensors").read_bytes() != self._last_checkpoint(), "training changed nothing"
        return folder

    def assert_engines_hold_the_weights(self, replicas=None):
        folder = self.save_checkpoint()
        for replica in replicas or self.manager.replicas:
            for got, wanted in zip(replica.tensors(), replica.fresh_load(folder), strict=True):
                assert_same_bits(got, wanted)

    def _last_checkpoint(self):
        last = self._folder.parent / f"step{self.step - 1}"
        return ((last if last.exists() else self._folder) / "model.safetensors").read_bytes()

    def _start_group(self, name, ranks, make):
        shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=0, WORLD_SIZE=ranks, RAY_LOCAL_WORLD_SIZE=ranks)
        shared |= dict(DIST_INIT_METHOD=(self._folder.parent / f"{name}.store").as_uri())
        return [self.cluster.start(f"{name}_{rank}", make, RANK=rank, **shared) for rank in range(ranks)]


@contextlib.contextmanager
def job(folder, *overrides, ranks=2, tp=2, replicas=1):
    config = configure(f"model.path={folder}", f"rollout.tensor_model_parallel_size={tp}", *SMALL, *overrides)
    gc.freeze()  # verl collects garbage often, and would walk through all that was imported.
    with actors.Cluster() as cluster, mock.patch("verl.checkpoint_engine.base.RayWorkerGroup", actors.WorkerGroup):
        started = Job(cluster, folder, config, ranks)
        for _ in range(replicas):
            started.add_replica()
        yield started
