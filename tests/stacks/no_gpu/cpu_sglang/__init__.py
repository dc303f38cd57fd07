"""An SGLang plug-in that makes a CPU behave as a GPU does. SGLang loads it in each of its processes.

SGLang reads ENVIRONMENT as it is imported, and must be started with ARGUMENTS.
"""

import importlib.util
import multiprocessing
import os
from pathlib import Path

ENVIRONMENT = dict(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_CPU_OMP_THREADS_BIND="|".join("0" * 8),  # Only the compiled kernels heed it.
    SGLANG_NCCL_SO_PATH=os.devnull,  # PyPI's PyTorch brings NCCL, which SGLang would start even on a CPU.
)
# SGLang spawns its processes, as CUDA demands. With this it forks them, which saves each a long import.
FORK = dict(CPU_SGLANG_FORK="1")
ARGUMENTS = dict(
    device="cpu",
    attention_backend="torch_native",
    disable_overlap_schedule=True,
    grammar_backend="none",
    sleep_on_idle=True,  # Or each scheduler would keep a core busy.
)


def only_models(*modules):
    """Variables that keep SGLang from importing its other 200 models, which takes a minute."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    return dict(SGLANG_DISABLED_MODEL_ARCHS=",".join({path.stem for path in folder.glob("*.py")} - set(modules)))


def install():
    import torch
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_executor import model_runner
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

    from cpu_sglang.memory_saver import MemorySaver

    # A PyTorch that was built for CUDA takes that for the default, with or without a GPU.
    get_device_module = torch.get_device_module
    torch.get_device_module = lambda device=None: get_device_module("cpu" if device is None else device)
    # The CPU edition pads heads and widths for its kernels, and has rotary embeddings only for DeepSeek.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
    model_runner.ModelRunner.init_threads_binding = lambda runner: None
    saver, create = MemorySaver(), TorchMemorySaverAdapter.create
    TorchMemorySaverAdapter.create = staticmethod(lambda enable: saver if enable else create(False))
    if FORK.keys() <= os.environ.keys():
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *arguments, **keywords: None
