"""What the tests ask of vLLM's workers."""

from dataclasses import replace

import torch

from reshard._engines import WorkerReply
from reshard.vllm import WorkerExtension
from vllm_oracle import fresh_load, tensors_of


class Probe(WorkerExtension):
    def _reshard_step(self, request):
        """Only on a GPU does a release that can lend its KV cache do so. The Updater is to pause as it would there."""
        reply = WorkerReply.decode(super()._reshard_step(request))
        status = reply.status and replace(reply.status, lends_memory=hasattr(self, "set_kv_cache_reclaimable"))
        return replace(reply, status=status).encode()

    def differences_from(self, folder):
        """The names of the tensors that are not as vLLM makes them when it starts from `folder`."""
        live, fresh = tensors_of(self.model_runner.get_model()), tensors_of(fresh_load(self, folder))
        return sorted(name for name in live | fresh if not _is_same(live.get(name), fresh.get(name)))


def _is_same(one, other):
    if one is None or other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (one, other)))
