"""The real engines, behind stand-ins for verl's server actors, whose own code starts them on GPUs.

An engine gets the launch arguments that verl's configuration holds. Each notes what is asked of it, in order.
"""

import asyncio
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import verl_host  # noqa: F401

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("sglang_engine", "vllm_engine")]

import cpu_sglang
import vllm_ranks

# isort: split
import verl_on_sglang  # noqa: F401

# isort: split
import verl.workers.rollout.vllm_rollout.utils  # noqa: F401
from omegaconf import OmegaConf
from sglang.srt.layers.quantization import fp8
from transformers import AutoConfig
from verl.utils.sglang.sglang_fp8_utils import build_sglang_fp8_quant_config
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

import actors
from jobs import free_address


class Server:
    """What the server actors of both engines have."""

    def __init__(self, log):
        self._log = log

    def note(self, event):
        with self._log.open("a") as file:
            print(event, file=file)

    def set_global_steps(self, global_steps):
        self.note(f"step={global_steps}")

    def abort_all_requests(self):
        self.note("abort")

    def release_kv_cache(self):
        self.note("release_kv_cache")

    def resume_kv_cache(self):
        self.note("resume_kv_cache")

    def resume_generation(self):
        self.note("resume_generation")


class SglangServer(Server):
    def __init__(self, running):
        super().__init__(running.log)
        self._port = int(running.url.rpartition(":")[2])

    def get_server_address(self):
        return "127.0.0.1", self._port


class VllmFrontEnd:
    """In the place of AsyncLLM."""

    def __init__(self, workers):
        self.workers = workers
        self.can_flush = True

    async def reset_prefix_cache(self, reset_connector):
        return self.can_flush

    async def collective_rpc(self, method, timeout, args, kwargs):
        calls = (worker.apply(in_thread, method, *args, **kwargs or {}) for worker in self.workers)
        return await asyncio.gather(*calls)


class VllmServer(Server):
    """Like verl's, it drops the engine's answers."""

    def __init__(self, log, workers):
        super().__init__(log)
        self.engine = VllmFrontEnd(workers)

    def __ray_call__(self, function, *args):
        """Ray gives every actor this."""
        return function(self, *args)

    async def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        if method != "_reshard_step":
            self.note(method)
        elif args[0] == "receive":
            self.note(f"receive:{json.loads(args[1])['level']}")
        elif args[0] != "look":
            self.note(args[0])
        await self.engine.collective_rpc(method=method, timeout=timeout, args=args, kwargs=kwargs)

    def wake_up(self, tags):
        self.note(f"wake:{','.join(tags)}")

    async def clear_kv_cache(self):
        self.note("flush")
        await self.engine.reset_prefix_cache(reset_connector=True)


async def in_thread(worker, method, /, *args, **kwargs):
    """A vLLM worker has no event loop."""
    return await asyncio.to_thread(getattr(worker, method), *args, **kwargs)


class Replica:
    """What verl's checkpoint manager sees of one. `workers` are its helpers, if it is standalone."""

    workers = ()

    def __getattr__(self, method):
        return lambda **_: getattr(self.server, method).remote()

    def events(self):
        """Since the last call."""
        events = self.log.read_text().split()
        self.log.write_text("")
        return events


def going_to_sleep(model, export=cpu_sglang.weight_updater._export_static_state):
    """On a CPU, SGLang releases nothing. On a GPU its parameters come back blank."""
    for parameter in model.parameters():
        parameter.data.zero_()
    return export(model)


cpu_sglang.weight_updater._export_static_state = going_to_sleep


class SglangReplica(Replica):
    def __init__(self, cluster, index, folder, rollout, **arguments):
        arguments |= dict(
            OmegaConf.to_container(rollout.engine_kwargs.sglang), tp_size=rollout.tensor_model_parallel_size
        )
        if rollout.quantization:
            arguments["json_model_override_args"] = json.dumps({"quantization_config": build_sglang_fp8_quant_config()})
            fp8._is_cpu = False  # Its last step on a CPU needs AMX. That on a GPU is plain PyTorch.
        self.running = cluster.enter_context(cpu_sglang.server(folder, load_format=rollout.load_format, **arguments))
        self.log = self.running.log
        self.server = cluster.start(f"sglang_server_{index}_0", lambda: SglangServer(self.running))
        self.events()

    def sleep(self):
        self.running.http("release_memory_occupation", {"tags": ["kv_cache", "weights"]})

    def tensors(self):
        return self.running.tensors()

    def fresh_load(self, folder):
        return self.running.fresh_load(folder)


class VllmReplica(Replica):
    def __init__(self, cluster, index, folder, rollout):
        arguments = dict(rollout.engine_kwargs.vllm, tp=rollout.tensor_model_parallel_size)
        if rollout.quantization:
            # This is all that it reads of verl's server.
            server = SimpleNamespace(
                config=rollout, model_config=SimpleNamespace(hf_config=AutoConfig.from_pretrained(folder))
            )
            arguments["quantization"], arguments["hf_overrides"] = vLLMHttpServer._apply_quantization(server)
        verls = "verl.workers.rollout.vllm_rollout.utils.vLLMColocateWorkerExtension"
        extension = arguments.pop("worker_extension_cls", verls)
        config = vllm_ranks.configure(folder, extension=extension, load_format=rollout.load_format, **arguments)
        port = int(free_address().rpartition(":")[2])
        self.ranks = actors.WorkerGroup(
            [
                cluster.start(
                    f"vllm_worker_{index}_{rank}",
                    lambda rank=rank: vllm_ranks.start_worker(config, rank, port),
                    VERL_REPLICA_RANK=index,
                    VERL_RAY_JOB_ID=cluster.job_id(),
                )
                for rank in range(arguments["tp"])
            ]
        )
        self.log = folder.parent / f"vllm-{index}.log"
        self.log.touch()
        self.server = cluster.start(f"vllm_server_{index}_0", lambda: VllmServer(self.log, self.ranks.workers))

    def sleep(self):
        self.ranks.apply(drop_weights)

    def tensors(self):
        return self.ranks.apply(served)

    def fresh_load(self, folder):
        return self.ranks.apply(loaded, folder)


def drop_weights(worker):
    vllm_ranks.drop_weights(worker.get_model())


def served(worker):
    return {name: tensor.cpu() for name, tensor in vllm_ranks.tensors_of(worker.get_model()).items()}


def loaded(worker, folder):
    return vllm_ranks.tensors_of(vllm_ranks.fresh_load(worker, folder))
