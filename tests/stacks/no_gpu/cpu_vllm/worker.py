"""vLLM's CPU worker, which sleeps as its GPU worker does."""

from unittest import mock

import torch
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.v1.worker import cpu_worker, gpu_worker

from cpu_vllm import memory


class Worker(cpu_worker.CPUWorker):
    wake_up = gpu_worker.Worker.wake_up

    def load_model(self, **options):
        # Only the models go in a pool. The runner's tensors for the host would look no different from the GPU's.
        load = BaseModelLoader.load_model
        pooled = memory.pool("weights")(load) if self.model_config.enable_sleep_mode else load
        with mock.patch.object(BaseModelLoader, "load_model", pooled):
            super().load_model(**options)

    def sleep(self, level=1):
        # vLLM asserts that free memory has not shrunk, which on a shared host it may.
        with (
            mock.patch.object(torch.cuda, "mem_get_info", lambda: (0, 0)),
            mock.patch.object(torch.accelerator, "get_memory_info", lambda: (0, 0), create=True),
        ):
            gpu_worker.Worker.sleep(self, level)

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes
