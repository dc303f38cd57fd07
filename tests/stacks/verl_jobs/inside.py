"""What tests do inside a job. Each public function takes verl's trainer, and runs by main_ppo.Job.run."""

import contextlib
import importlib
import shutil
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

import ray
import torch
import transformers
from omegaconf import OmegaConf, open_dict
from safetensors.torch import load_file, save_file

from reshard._control import store_group
from reshard._control.actors import _fetch

PROMPT = list(range(100, 170))  # Longer than a block of the KV cache, so that a prefix cache has something to keep.
FRESH, STALE = 1e-3, 2e-2  # An fp32 engine is within the first of the trainer, and one step away is beyond the second.


def manager_of(trainer):
    return getattr(trainer, "standalone_checkpoint_manager", trainer.checkpoint_manager)


def on_workers(handles, function, *arguments):
    """Calls `function(worker, ...)` on verl's workers, of which one actor may hold several."""

    def call(actor):
        (worker,) = getattr(actor, "worker_dict", {"": actor}).values()
        return function(worker, *arguments)

    return ray.get([handle.__ray_call__.remote(call) for handle in handles])


def on_trainer_ranks(trainer, function, *arguments):
    return on_workers(trainer.actor_rollout_wg.workers, function, *arguments)


def change_weights(trainer):
    """As a training step would. Colocated replicas stay awake, with the old weights."""

    def change(worker):
        engine = worker.actor.engine
        chunks = torch.nn.ModuleList(engine.module if isinstance(engine.module, list) else [engine.module])
        with engine.eval_mode() if engine.is_param_offload_enabled else contextlib.nullcontext():  # Loads them.
            for parameter in chunks.parameters():
                if parameter.requires_grad:
                    parameter.data.mul_(0.9 if step % 2 else 1.1).add_(0.0003 * step)

    step = trainer.global_steps = trainer.global_steps + 1
    on_trainer_ranks(trainer, change)


def update(trainer, awake=None):
    """Returns the metrics. `awake` are the colocated replicas to put to sleep first, if not all."""
    manager = manager_of(trainer)
    if manager.backend != "naive":
        return manager.update_weights(trainer.global_steps)
    for index in range(len(manager.replicas)) if awake is None else awake:
        _run(manager.replicas[index].sleep())
    manager.update_weights(trainer.global_steps)
    return on_trainer_ranks(trainer, lambda worker: worker.actor._actor.metrics)[0]


def step_and_update(trainer, awake=None):
    """Returns the metrics, once every replica has been seen to serve the new weights."""
    change_weights(trainer)
    metrics = update(trainer, awake)
    assert_fresh(trainer)
    return metrics


def on_engine_ranks(trainer, index, function, *arguments):
    """Calls `function(model, ...)` in each of a replica's own processes."""
    return _engine_of(trainer).on_ranks(manager_of(trainer).replicas[index], function, *arguments)


def on_servers(trainer, index, function):
    """Calls `function(server)` in verl's actors for a replica."""
    return ray.get([server.__ray_call__.remote(function) for server in manager_of(trainer).replicas[index].servers])


def paused(trainer):
    return [
        on_servers(trainer, index, _engine_of(trainer).is_paused)[0]
        for index in range(len(manager_of(trainer).replicas))
    ]


def look(trainer, replicas=None):
    """For each replica: the step that it says it serves, the largest gap between its log-probabilities and those of the
    trainer's weights, and the tensors in which it differs from a fresh load of those."""
    engine = _engine_of(trainer)
    chosen = [one for index, one in enumerate(manager_of(trainer).replicas) if replicas is None or index in replicas]
    with _saved(trainer) as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return [(*_generate(replica, model), engine.differences(replica, folder)) for replica in chosen]


def differences_after(trainer, convert):
    """The tensors in which the first replica differs from a fresh load of what `convert` makes of the trainer's."""
    with _saved(trainer) as folder:
        save_file(convert(load_file(folder / "model.safetensors")), folder / "converted")
        (folder / "converted").replace(folder / "model.safetensors")
        return _engine_of(trainer).differences(manager_of(trainer).replicas[0], folder)


def assert_fresh(trainer, replicas=None):
    found = look(trainer, replicas)
    assert found
    for step, gap, differences in found:
        assert (step, differences) == (trainer.global_steps, []) and gap < FRESH, found


def assert_stale(trainer, replicas=None):
    """The control: each oracle notices an update that was left out."""
    found = look(trainer, replicas)
    assert found
    for step, gap, differences in found:
        assert step < trainer.global_steps and gap > STALE and differences, found


def kill_server(trainer, index):
    for server in manager_of(trainer).replicas[index].servers:
        ray.kill(server)
        name = _name_of(trainer, index)
        while name in ray.util.list_named_actors():
            time.sleep(0.1)


def restart_server(trainer, index):
    """It comes up with dummy weights."""
    replica = manager_of(trainer).replicas[index]
    replica.servers = []
    _run(replica.launch_servers())


def reconfigure(trainer, changes):
    """Has the trainer's workers start anew with these settings, which are below actor_rollout_ref. The servers stay."""

    def start_anew(worker):
        with open_dict(worker.config):
            for key, value in changes.items():
                OmegaConf.update(worker.config, key, value, merge=False, force_add=True)
        worker.set_dispatch_collect = lambda **_: None  # It is registered already.
        worker.init_model()

    on_trainer_ranks(trainer, start_anew)


def keep_the_cache(trainer, keeps):
    """Sets rollout.free_cache_engine to the opposite, in the servers and the configuration. They must be awake."""

    def set_in(holder):
        object.__setattr__(holder.config, "free_cache_engine", not keeps)

    for replica in manager_of(trainer).replicas:
        set_in(replica)
        ray.get([server.__ray_call__.remote(set_in) for server in replica.servers])
    reconfigure(trainer, {"rollout.free_cache_engine": not keeps})


def calls_in_an_update(trainer):
    """For each trainer rank: the methods that it calls on Ray actors, and its agreements with the other ranks."""

    def watch(worker):
        spies = (ray.actor.ActorHandle, "_actor_method_call"), (store_group, "_gather")
        worker.patches = [mock.patch.object(*spy, autospec=True, side_effect=getattr(*spy)) for spy in spies]
        worker.spies = [patch.start() for patch in worker.patches]

    def count(worker):
        for patch in worker.patches:
            patch.stop()
        actors, agreements = worker.spies
        calls = [(call.args[1], _fetch in call.kwargs["args"][:1]) for call in actors.call_args_list]
        # A call is taken up again after each second, which a busy machine may need.
        assert sum(is_again for _, is_again in calls) <= time.monotonic() - start
        return [method for method, is_again in calls if not is_again], agreements.call_count

    on_trainer_ranks(trainer, watch)
    start = time.monotonic()
    update(trainer)
    return on_trainer_ranks(trainer, count)


def configure_reshard(trainer, **settings):
    """In the place of those under rollout.checkpoint_engine.engine_kwargs.reshard."""

    def start_anew(helper):
        helper.rollout_config.checkpoint_engine.engine_kwargs["reshard"] = settings
        helper.__init__(helper.rollout_config, helper.model_config, **helper.extra_rollout_kwargs)

    reconfigure(trainer, {"rollout.checkpoint_engine.engine_kwargs.reshard": settings})
    if (old := manager_of(trainer)).backend != "naive":
        on_workers([helper for replica in old.replicas for helper in replica.workers], start_anew)
        old.config.engine_kwargs["reshard"] = settings
        trainer.standalone_checkpoint_manager = type(old)(old.config, old.actor_wg, old.replicas)


def connect_with(trainer, **settings):
    configure_reshard(trainer, **settings)
    update(trainer)


def _engine_of(trainer):
    return importlib.import_module(f"on_{trainer.config.actor_rollout_ref.rollout.name}")


def _name_of(trainer, index):
    return (
        f"{trainer.config.actor_rollout_ref.rollout.name}_server_{manager_of(trainer).replicas[index].replica_rank}_0"
    )


def _run(work):
    from verl.utils.ray_utils import auto_await

    async def wait():
        return await work

    return auto_await(wait)()


@contextlib.contextmanager
def _saved(trainer):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        shutil.copytree(trainer.config.actor_rollout_ref.model.path, folder)
        on_trainer_ranks(trainer, _save_gathered, folder)
        yield folder


def _save_gathered(worker, folder):
    """By verl's own exporter, but that it would round FSDP's merged LoRA to bf16."""
    engine = worker.actor.engine
    if engine.model_config.lora_rank:
        tensors = _merged_by_hand(engine.module, engine.model_config.lora_alpha / engine.model_config.lora_rank)
    else:
        tensors = {name: tensor.detach().clone() for name, tensor in type(engine).get_per_tensor_param(engine)[0]}
    if worker.rank == 0:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def _merged_by_hand(fsdp1, scale):
    with fsdp1.summon_full_params(fsdp1, writeback=False):
        whole = {name.removeprefix("base_model.model."): one.clone() for name, one in fsdp1.named_parameters()}
    for layer in [name.removesuffix("base_layer.weight") for name in whole if name.endswith("base_layer.weight")]:
        a, b = (whole.pop(f"{layer}lora_{factor}.default.weight") for factor in "AB")
        whole[f"{layer}weight"] = whole.pop(f"{layer}base_layer.weight") + scale * b @ a
    return whole


@torch.no_grad()
def _generate(replica, model):
    sampling = dict(temperature=1.0, top_p=1.0, top_k=-1, max_new_tokens=8, logprobs=True, ignore_eos=True)
    request = dict(prompt_ids=PROMPT, sampling_params=sampling, request_id=uuid.uuid4().hex)
    output = ray.get(replica.server_handle.generate.remote(**request), timeout=300)
    tokens = torch.tensor(output.token_ids)
    assert len(tokens) == 8, output
    logits = model(torch.tensor([PROMPT + output.token_ids[:-1]]), logits_to_keep=len(tokens)).logits[0]
    gaps = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0] - torch.tensor(output.log_probs)
    return output.extra_fields["global_steps"], gaps.abs().max().item()
