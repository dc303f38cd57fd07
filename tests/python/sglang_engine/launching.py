"""Runs the real SGLang on CPU: its HTTP server or its Engine, with their schedulers, loaders and model classes.

The device and its kernels are those of tests/stacks/no_gpu. Besides:
- Processes are forked and not spawned, so that a test can put faults into them, and starts a server in seconds.
- /get_weights_by_name makes each rank save its tensors, and requests are noted in a file.
"""

import contextlib
import copy
import functools
import gc
import hashlib
import json
import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import tempfile
import time
import traceback
import urllib.request
import warnings
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "stacks" / "no_gpu"))
import cpu_sglang

MODULES = ["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "deepseek_v2", "glm4_moe"]
MODULES += ["gpt_oss", "qwen2_5_vl", "qwen3_next", "gemma3_mm"]
os.environ.update(cpu_sglang.ENVIRONMENT, **cpu_sglang.FORK, **cpu_sglang.only_models(*MODULES))
os.environ.update(GLOO_SOCKET_IFNAME="lo", SGLANG_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
os.environ.update(OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", TQDM_DISABLE="1")
os.environ["SGLANG_PLUGINS"] = "none"  # `prepare` installs ours, whether or not SGLang can find it.

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import psutil
    import sglang.srt.models.registry  # noqa: F401
    import torch
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.entrypoints import http_server
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers import tokenizer_manager
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_loader import get_model
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.server_args import ServerArgs

API_KEY, ADMIN_KEY = "key-for-users", "key-for-admins"
NOTED = ["pause_generation", "resume_memory_occupation", "begin_weight_update", "update_weights_from_tensor"]
NOTED += ["end_weight_update", "flush_cache", "update_weight_version", "continue_generation"]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
DEFAULTS = cpu_sglang.ARGUMENTS | dict(
    enable_memory_saver=True,
    log_level="error",
    max_total_tokens=128,
    max_running_requests=4,
    skip_server_warmup=True,
    skip_tokenizer_init=True,
)


def when_tensors_come(action):
    """For `before`: in each rank, `action` takes the place of reading an update's request."""
    TpModelWorker.deserialize_own_rank = action


def tensors_of(model):
    """Parameters, buffers, and the derived state that lies in plain attributes."""
    found = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    for prefix, module in model.named_modules():
        found |= {f"{prefix}.{name}": value for name, value in vars(module).items() if isinstance(value, torch.Tensor)}
    return {name: tensor.data for name, tensor in found.items()}


def save_tensors(worker, request):
    """In a rank: saves the tensors that it serves, or those of a second model that SGLang loads afresh."""
    out, folder, load_format = json.loads(request.name)
    runner = worker.model_runner
    model = runner.model
    if folder:
        config = copy.copy(runner.model_config)
        config.model_path = folder
        with runner.weight_update_scope():
            model = get_model(
                model_config=config, load_config=LoadConfig(load_format), device_config=DeviceConfig("cpu")
            )
    tensors = tensors_of(model)
    path = Path(out) / str(torch.distributed.get_rank())
    torch.save((tensors, {name: tensor.data_ptr() for name, tensor in tensors.items()}), path.with_suffix(".part"))
    path.with_suffix(".part").rename(path.with_suffix(".pt"))


def prepare(log, cpu_padding=False):
    """Changes this process, which is to start SGLang."""

    def noted(name, method):
        @functools.wraps(method)
        async def note(*arguments, **keywords):
            with log.open("a") as file:
                print(name, file=file)
            return await method(*arguments, **keywords)

        return note

    for name in NOTED:
        setattr(TokenizerManager, name, noted(name, getattr(TokenizerManager, name)))
    pad = model_runner.adjust_config_with_unaligned_cpu_tp
    cpu_sglang.install()
    if cpu_padding:
        model_runner.adjust_config_with_unaligned_cpu_tp = pad
    for name in ("import_processors", "get_processor_wrapper", "get_mm_processor"):  # The models have none.
        setattr(tokenizer_manager, name, lambda *arguments, **keywords: None)
    # Data-parallel ranks wait for each other, and each would sleep for a second.
    IdleSleeper.maybe_sleep = lambda sleeper: sleeper.poller.poll(30 if get_parallel().attn_dp_size > 1 else 1000)
    sys.modules.setdefault("megatron", None)  # A debugging aid would import it, for seconds.
    TpModelWorker.get_weights_by_name = save_tensors
    gc.freeze()  # SGLang collects garbage often, and would walk through all that was imported.


@dataclass
class Running:
    ranks: int
    log: Path
    url: str = ""
    engine: Engine | None = None

    def tensors(self):
        """What each rank serves."""
        return [tensors for tensors, _ in self._saved()]

    def addresses(self):
        return [addresses for _, addresses in self._saved()]

    def fresh_load(self, folder, load_format="auto"):
        """What each rank would serve, had SGLang been started from `folder`, which must not change afterwards."""
        name = hashlib.sha256(f"{folder} {load_format}".encode()).hexdigest()
        kept = self.log.with_name(f"{self.log.name}-{name}")  # In a file, as the tests' jobs are forked.
        if not kept.exists():
            torch.save([tensors for tensors, _ in self._saved(str(folder), load_format)], kept)
        return torch.load(kept)

    def requests(self):
        """Those in NOTED, since the last call."""
        names = self.log.read_text().split()
        self.log.write_text("")
        return names

    def version(self):
        return (self.engine.get_model_info() if self.engine else self.http("model_info", key=API_KEY))["weight_version"]

    def http(self, route, body=None, key=ADMIN_KEY, timeout=60):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/{route}", None if body is None else json.dumps(body).encode(), headers
        )
        with OPENER.open(request, timeout=timeout) as response:
            return json.loads(response.read())

    def _saved(self, folder=None, load_format=None):
        with tempfile.TemporaryDirectory() as out:
            name = json.dumps([out, folder, load_format])
            if self.engine:
                self.engine.get_weights_by_name(name)
            else:
                with contextlib.suppress(urllib.error.HTTPError):  # It says that there is no such weight.
                    self.http("get_weights_by_name", {"name": name})
            paths = [Path(out) / f"{rank}.pt" for rank in range(self.ranks)]
            wait_until(lambda: all(path.exists() for path in paths), "every rank to save its tensors")
            return [torch.load(path) for path in paths]


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.03)


@contextlib.contextmanager
def clearing_up(pid):
    """Removes the files in /dev/shm that SGLang's processes under `pid` leave behind when they are killed."""
    files = set()
    with contextlib.suppress(psutil.Error, OSError):
        for child in psutil.Process(pid).children(recursive=True):
            files.update(re.findall(r"/dev/shm/sgl\S+", Path(f"/proc/{child.pid}/maps").read_text()))
            files.update(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{child.pid}_*"))
    yield
    for file in files:
        Path(file).unlink(missing_ok=True)


def free_port():
    """DP attention takes the ports from 233 above it unasked. So they lie below those that connections are given."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with contextlib.suppress(OSError):
            for needed in (port, *range(port + 233, port + 245)):
                socket.create_server(("127.0.0.1", needed)).close()
            return port


def count_ranks(arguments):
    return arguments.get("tp_size", 1) * arguments.get("pp_size", 1)


@contextlib.contextmanager
def server(folder, *, before=lambda: None, cpu_padding=False, **arguments):
    """An HTTP server on loopback, with both keys unless `arguments` say otherwise. `before` runs in its process."""
    port = arguments.get("port") or free_port()
    arguments = DEFAULTS | dict(api_key=API_KEY, admin_api_key=ADMIN_KEY, host="127.0.0.1", port=port) | arguments

    def launch():
        # Not a session of its own: Linux would then not let a waiting trainer yield its core to the server.
        os.setpgid(0, 0)
        multiprocessing.current_process().authkey = os.urandom(32)  # As in a program that we did not start.
        prepare(running.log, cpu_padding)
        before()
        try:
            http_server.launch_server(ServerArgs(model_path=str(folder), **arguments))
        finally:
            traceback.print_exc()
            os._exit(1)  # Without waiting for its children.

    def is_up():
        assert process.is_alive(), "the server did not start"
        with contextlib.suppress(OSError):
            return OPENER.open(f"{running.url}/ready", timeout=5).close() is None

    with tempfile.NamedTemporaryFile() as log:
        running = Running(count_ranks(arguments), Path(log.name), url=f"http://127.0.0.1:{port}")
        process = multiprocessing.get_context("fork").Process(target=launch)
        process.start()
        try:
            wait_until(is_up, "the server to start")
            yield running
        finally:
            with clearing_up(process.pid), contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


@contextlib.contextmanager
def engine(folder, **arguments):
    """An sglang.Engine. It takes over the process's signals and children, so call this in a job."""
    with tempfile.NamedTemporaryFile() as log:
        prepare(Path(log.name))
        running = Running(
            count_ranks(arguments), Path(log.name), engine=Engine(model_path=str(folder), **DEFAULTS | arguments)
        )
        try:
            yield running
        finally:
            with clearing_up(os.getpid()):
                running.engine.shutdown()
