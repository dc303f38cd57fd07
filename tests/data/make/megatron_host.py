"""Lets Megatron-Core run with no GPU and no TransformerEngine. Import it before Megatron.

Nothing here decides a tensor's name, shape or place.
"""

import os
import warnings
from contextlib import nullcontext
from typing import Any
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"
warnings.filterwarnings("ignore", module="megatron")

from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker  # noqa: E402
from megatron.core.transformer import multi_latent_attention  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.multi_latent_attention import MLASelfAttention  # noqa: E402

mock.patch("torch.cuda.current_device", lambda: "cpu").start()
mock.patch("torch.cuda.synchronize").start()
# Older releases lack those that have `create`. An empty tuple matches no tensor.
mock.patch(f"{MLASelfAttention.__module__}.QuantizedTensor", (), create=True).start()
mock.patch(
    "megatron.core.transformer.multi_token_prediction.is_inference_column_parallel_linear", lambda _: False, create=True
).start()
mock.patch("torch.Tensor.cuda", lambda tensor, *args, **kwargs: tensor).start()
mock.patch.object(CudaRNGStatesTracker, "fork", lambda *args: nullcontext()).start()
mock.patch.object(
    RotaryEmbedding,
    "_get_cached_emb",
    lambda self, length, offset, *_: self._get_emb_and_scale(length, offset),
    create=True,
).start()


class LocalLatentKernel(DotProductAttention):  # type: ignore[misc, unused-ignore]
    """The local kernel. It drops the head sizes that MLA passes, which only TransformerEngine's accepts."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{key: value for key, value in settings.items() if not key.endswith("_channels")})


def adapt_latent_attention(block: Any) -> None:
    for layer in block.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = LocalLatentKernel


# Build MLA from the modules that its spec names. Without `q_lora_rank`, Megatron would otherwise insist on a
# TransformerEngine norm inside `linear_q_proj`, which DeepSeek's models do not have.
mock.patch.object(MLASelfAttention, "_resolve_qk_norm_config", lambda self, modules: vars(modules), create=True).start()

# Release 0.16 does not notice everywhere that TransformerEngine is absent.
vars(moe_utils).setdefault("te_general_gemm", None)
multi_latent_attention.HAVE_TE = False
