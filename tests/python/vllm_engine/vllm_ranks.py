"""vLLM's real workers, one in each process of a job, with no executor or scheduler above them."""

import contextlib
import gc
import os
import subprocess
from functools import partial

import no_gpu  # noqa: F401

# isort: split
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.worker_base import WorkerWrapperBase

import cpu_vllm.worker  # noqa: F401
import reshard
from checkpoints import Files
from jobs import PROGRAM, Job, assert_same_bits, free_address, run
from reshard._engines import WorkerReply, WorkerRequest
from vllm_oracle import fresh_load, tensors_of

with contextlib.suppress(ImportError):  # Once, for all the workers that are forked.
    import vllm.v1.worker.cpu.standalone_model_runner  # noqa: F401

SMALL = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32, "kv_cache_memory_bytes": 1 << 22}
SMALL["enable_sleep_mode"] = True
OPTIONS = reshard.Options(timeout=60, group_bytes=4096)
EXTENSION = "reshard.vllm.WorkerExtension"

# vLLM collects garbage around every load, which is slow with all that it has imported.
os.register_at_fork(before=gc.freeze)
gc.unfreeze = lambda: None


def configure(folder, tp=1, pp=1, dp=1, ep=False, extension=EXTENSION, **arguments):
    """Call it before forking: it imports the model's class."""
    return EngineArgs(
        str(folder),
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        data_parallel_size=dp,
        enable_expert_parallel=ep,
        worker_extension_cls=extension,
        distributed_executor_backend="mp",
        use_tqdm_on_load=False,
        **SMALL | arguments,
    ).create_engine_config()


def start_worker(config, rank, port):
    """For a process with no process group yet. `port` is a free one, the same on all ranks."""
    parallel = config.parallel_config
    parallel.data_parallel_rank, rank = divmod(rank, parallel.world_size)
    parallel._data_parallel_master_port_list = [int(port)]
    parallel.data_parallel_index = parallel.data_parallel_rank_local = parallel.data_parallel_rank
    arguments = {"vllm_config": config, "local_rank": rank, "rank": rank, "is_driver_worker": rank == 0}
    wrapper = WorkerWrapperBase(rpc_rank=0)
    wrapper.init_worker([arguments | {"distributed_init_method": f"tcp://127.0.0.1:{port}"}])
    with set_current_vllm_config(config):
        wrapper.worker.init_device()
    wrapper.worker.load_model()
    return wrapper.worker


def workers(config, function):
    """A job that calls `function(worker)` on every rank of an engine."""
    port = free_address().rpartition(":")[2]
    size = config.parallel_config.world_size_across_dp
    return Job(lambda rank: function(start_worker(config, rank, port)), size, distributed=False)


def drop_weights(model):
    """As sleep level 2 does: every parameter keeps its address, and loses its bytes."""
    for parameter in model.parameters():
        torch.empty(0, dtype=torch.uint8).set_(parameter.untyped_storage()).fill_(0x55)


def reply_to(worker, *request):
    return WorkerReply.decode(worker._reshard_step(WorkerRequest(*request).encode()))


def step(worker, name):
    reply = reply_to(worker, name)
    assert reply.failure is None, reply.failure
    return reply


def follow(worker, folders, receive):
    model = worker.model_runner.get_model()
    addresses = {name: tensor.data_ptr() for name, tensor in tensors_of(model).items()}
    for version in (1, 2):
        worker.sleep(2)
        worker.wake_up(["weights"])
        assert next(model.parameters()).float().isnan().all()
        receive(version)
        assert_same_bits(tensors_of(model), tensors_of(fresh_load(worker, folders[version])))
        assert {name: tensor.data_ptr() for name, tensor in tensors_of(model).items()} == addresses


def send(source, address, versions=(1, 2)):
    with reshard.Sender(source, address, options=OPTIONS) as sender:
        return [sender.send(version) for version in versions]


def update_twice(folders, address, *settings, prepare=None, trainer=None, start=None, **arguments):
    """Updates one engine twice with each of `settings`. Returns the trainer's last report.

    The engine starts from the first of `folders`, or from `start`.
    """
    runs = [(free_address() if index else address, one) for index, one in enumerate(settings or [{}])]

    def engine(worker):
        def receive(address, settings, version):
            assert worker.reshard_receive(address, timeout=60, **settings) == version
            assert step(worker, "audit").audit.version == version  # No post-processing is taken for damage.

        if prepare:
            prepare(worker)
        for one in runs:
            follow(worker, folders, partial(receive, *one))

    def train(rank):
        return [report for address, _ in runs for report in send(Files(folders), address)]

    config = configure(start or folders[0], **arguments)
    reports, _ = run(trainer or Job(train, distributed=False), workers(config, engine))
    return reports[0][-1]


def converted(original, folder, tp=1, pp=1, dp=1, ep=False):
    """Returns what `reshard convert` writes for these workers, and a function that has a worker check it."""
    spec = f"vllm:tp={tp},pp={pp},dp={dp},ep={tp * dp if ep else 1}"
    subprocess.run([PROGRAM, "convert", original, "--to", spec, "-o", folder], check=True)

    def compare(worker):
        subfolder = f"dp-{worker.parallel_config.data_parallel_index}/" * (dp > 1) + "pp-{pp_rank}/" * (pp > 1)
        pattern = subfolder and subfolder + "model-rank-{rank}-part-{part}.safetensors"
        ours = fresh_load(worker, folder, "sharded_state", pattern)
        assert_same_bits(tensors_of(ours), tensors_of(fresh_load(worker, original)))

    return folder, compare
