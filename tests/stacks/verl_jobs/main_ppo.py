"""Runs `python -m verl.trainer.main_ppo` on real Ray, and lets a test look inside it after each update."""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket

import cloudpickle
import pandas
import psutil
import pytest

import breakpoints
import cpu_verl
import tiny

HERE = Path(__file__).parent
MIXTURE_IN = os.environ.get("MIXTURE_IN", "standalone")
SECONDS = 1200  # For any one wait.
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="it has been written only for vLLM")

# Only the sizes of a small job on one host, and nothing about how weights move.
SMALL = """
    algorithm.adv_estimator=grpo data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=8
    data.dataloader_num_workers=0 reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.logger=[console] trainer.nnodes=1 trainer.n_gpus_per_node=2
    trainer.total_training_steps=2 trainer.val_before_train=false trainer.save_freq=-1 trainer.test_freq=-1
    trainer.resume_mode=disable @actor.use_torch_compile=false
    @model.use_remove_padding=false @model.enable_gradient_checkpointing=false
    @actor.optim.lr=1e-2 @actor.ppo_mini_batch_size=4 @actor.ppo_micro_batch_size_per_gpu=4
    @rollout.n=2 @rollout.enforce_eager=true @rollout.max_model_len=128 @rollout.max_num_seqs=16
    @rollout.max_num_batched_tokens=512 @rollout.log_prob_micro_batch_size_per_gpu=4 @rollout.agent.num_workers=1
    @rollout.checkpoint_engine.update_weights_bucket_megabytes=64
"""
OWN_RAY = """
    ray_kwargs.ray_init.num_cpus=24 +ray_kwargs.ray_init.num_gpus=4 +ray_kwargs.ray_init.include_dashboard=false
    +ray_kwargs.ray_init._node_ip_address=127.0.0.1 +ray_kwargs.ray_init.object_store_memory=200000000
"""
FSDP2 = """
    @actor.strategy=fsdp2 @actor.fsdp_config.use_torch_compile=false +@model.override_config.attn_implementation=sdpa
"""
STANDALONE = """
    trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.parameter_sync_step=1 @hybrid_engine=false
    @rollout.nnodes=1 @rollout.n_gpus_per_node=2
"""
RAY = dict(
    RAY_DEDUP_LOGS="0",
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
    RAY_enable_metrics_collection="0",
    REPORTER_UPDATE_INTERVAL_MS="600000",
    RAY_worker_register_timeout_seconds="600",
)


def recipe(page, *words):
    """The arguments that a page of the docs gives verl: those that name reshard, and any of `words`."""
    lines = (line.strip(" \\'") for line in (HERE.parents[2] / page).read_text().splitlines())
    found = [line for line in lines if line.lstrip("+").startswith("actor_rollout_ref.") and "reshard" in line]
    found = [line for line in found if any(word in line for word in words)]
    assert len(found) == len(words), found
    return " ".join(found)


def needs_dense(placement):
    return pytest.mark.skipif(
        placement == MIXTURE_IN, reason="verl's own transfer cannot load the CPU's packed experts"
    )


def save_model(folder, placement):
    """One placement gets a mixture of experts, and the other a dense model with a tied head."""
    if placement == MIXTURE_IN:
        return tiny.save(folder / "model", "qwen3_moe", **tiny.EXPERTS)
    return tiny.save(folder / "model", "qwen3", tie_word_embeddings=True)


class Job:
    def __init__(self, process, connection, log):
        self._process, self._connection, self._log = process, connection, log

    def updates(self):
        """Lets it train to its end. It yields each step whose update has just been made, and the job waits."""
        while (step := self._receive()) is not None:
            yield step
            self._connection.send_bytes(b"")

    def run(self, function, *arguments, **keywords):
        """Calls `function(trainer, ...)` in the actor that has verl's trainer."""
        self._connection.send_bytes(cloudpickle.dumps((function, arguments, keywords)))
        result, error = self._receive()
        if error:
            raise breakpoints.JobError(error)
        return result

    def output(self):
        """What all of its processes have printed so far."""
        return self._log.read_text(errors="replace")

    def await_output(self, text):
        """Ray passes on what its actors print a little later."""
        for _ in range(600):
            if text in (output := self.output()):
                return output
            time.sleep(0.1)
        raise AssertionError(f"main_ppo has not printed {text!r}:\n{output[-6000:]}")

    def _receive(self):
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll(SECONDS):
                return cloudpickle.loads(self._connection.recv_bytes())
        raise AssertionError(f"main_ppo has stopped:\n{self.output()[-6000:]}")


@contextlib.contextmanager
def start(model, *arguments, environment=None, hosts=1):
    """In `arguments`, @ is short for "actor_rollout_ref.". Several `hosts` have one GPU each."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, socket(AF_UNIX) as listener:  # Short, for Ray's sockets.
        folder = Path(scratch)
        prompts = [[dict(role="user", content=f"What is {number} plus one?")] for number in range(32)]
        rows = [dict(data_source="sums", prompt=prompt, reward_model=dict(ground_truth="")) for prompt in prompts]
        pandas.DataFrame(rows).assign(extra_info=[dict(index=0)] * 32).to_parquet(folder / "prompts.parquet")
        listener.bind(str(folder / "socket"))
        listener.listen()

        own = f"""data.train_files=prompts.parquet data.val_files=prompts.parquet @model.path={model}
            reward.custom_reward_function.path={HERE / "reward.py"}"""
        own += OWN_RAY if hosts == 1 else ""
        words = " ".join([SMALL, own, *arguments]).replace("@", "actor_rollout_ref.").split()
        variables = os.environ | RAY | cpu_verl.ENVIRONMENT | dict(RAY_TMPDIR=scratch) | (environment or {})
        variables["VERL_USE_EXTERNAL_MODULES"] += ",breakpoints"
        folders = os.getenv("PYTHONPATH"), HERE, HERE.parent, HERE.parents[1] / "python"
        variables["PYTHONPATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
        variables[breakpoints.SOCKET] = str(folder / "socket")
        log = Path(model).parent / "main_ppo.log"
        with log.open("w") as file, contextlib.ExitStack() as processes:

            def launch(*command):
                process = subprocess.Popen(command, cwd=folder, env=variables, stdout=file, stderr=file)
                processes.callback(_stop, process)
                return process

            if hosts > 1:
                variables["RAY_ADDRESS"] = _address_of(launch(sys.executable, HERE / "hosts.py", str(hosts)), log)
            process = launch(sys.executable, "-m", "verl.trainer.main_ppo", *words)
            yield Job(process, _accept(listener, process, log), log)


def _address_of(cluster, log):
    for _ in range(SECONDS):
        if found := re.search(r"The cluster is at (\S+)\.\n", log.read_text(errors="replace")):
            return found[1]
        if cluster.poll() is not None:
            break
        time.sleep(1)
    raise AssertionError(f"Ray did not start:\n{log.read_text(errors='replace')[-6000:]}")


def _accept(listener, process, log):
    listener.settimeout(1)
    for _ in range(SECONDS):
        with contextlib.suppress(TimeoutError):
            return Connection(listener.accept()[0].detach())
        if process.poll() is not None:
            break
    raise AssertionError(f"main_ppo did not start:\n{log.read_text(errors='replace')[-6000:]}")


def _stop(process):
    """Ray's workers and the engines make process groups of their own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for one in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()
