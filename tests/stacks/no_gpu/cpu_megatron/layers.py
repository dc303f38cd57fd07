"""TransformerEngine's layers in plain PyTorch, with its names and attributes for the parameters."""

import functools

import torch
from torch.nn import functional


class Layer(torch.nn.Module):
    """One that takes part in FP8, which is off."""

    def __init__(self):
        super().__init__()
        self.fp8, self.fp8_calibration, self.fp8_meta = False, False, dict(fp8_checkpoint=False)

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass

    def init_fp8_metadata(self, num_gemms):
        pass


def _parameter(shape, dtype, **attributes):
    """It is NaN until Megatron-Bridge loads it."""
    parameter = torch.nn.Parameter(torch.full(shape, torch.nan, dtype=dtype))
    vars(parameter).update(attributes)
    return parameter


def _normalize(layer, hidden, weight):
    return functional.rms_norm(hidden, weight.shape, weight + layer.zero_centered_gamma, layer.eps)


class RMSNorm(Layer):
    def __init__(self, normalized_shape, eps, sequence_parallel, zero_centered_gamma, params_dtype, device):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.weight = _parameter([normalized_shape], params_dtype, sequence_parallel=sequence_parallel)

    def forward(self, hidden):
        return _normalize(self, hidden, self.weight)


class LayerNorm(Layer):
    """Vision towers and indexers have these, and no test runs either."""

    def __init__(self, normalized_shape, sequence_parallel, params_dtype, **settings):
        super().__init__()
        self.weight = _parameter([normalized_shape], params_dtype, sequence_parallel=sequence_parallel)
        self.bias = _parameter([normalized_shape], params_dtype, sequence_parallel=sequence_parallel)


class GatedRMSNorm(torch.nn.Module):
    """mamba_ssm's. No test runs it."""

    def __init__(self, hidden_size, dtype, **settings):
        super().__init__()
        self.weight = _parameter([hidden_size], dtype)


class Projections(Layer):
    def __init__(self, names, *, in_features, out_features, bias, parallel_mode, tp_size, tp_group, **settings):
        super().__init__()
        self.use_bias, self.parallel_mode, self.tp_size, self.tp_group = bias, parallel_mode, tp_size, tp_group
        self.sequence_parallel = settings["sequence_parallel"] and tp_size > 1
        shape, cut = [out_features, in_features], int(parallel_mode == "row")
        shape[cut] //= tp_size if parallel_mode else 1
        self.out_features, self.in_features = shape
        dtype, sharded = settings["params_dtype"], dict(tensor_model_parallel=True, partition_stride=1)
        of_bias = {"column": sharded | dict(partition_dim=0), "row": dict(sequence_parallel=self.sequence_parallel)}
        for name in names:
            setattr(self, name, _parameter(shape, dtype, partition_dim=cut, **sharded))
            added = _parameter(shape[:1], dtype, **of_bias.get(parallel_mode, {})) if bias else torch.empty(0)
            setattr(self, name.replace("weight", "bias"), added)

    def project(self, hidden):
        from megatron.core.tensor_parallel import mappings

        assert not self.use_bias, "adding a bias has no stand-in"
        enter, leave = mappings.copy_to_tensor_model_parallel_region, mappings.reduce_from_tensor_model_parallel_region
        if self.sequence_parallel:
            enter = mappings.gather_from_sequence_parallel_region
            leave = mappings.reduce_scatter_to_sequence_parallel_region
        if self.parallel_mode == "column":
            hidden = enter(hidden, group=self.tp_group)
        hidden = functional.linear(hidden, self.weight)
        return leave(hidden, group=self.tp_group) if self.parallel_mode == "row" else hidden


class Linear(Projections):
    def __init__(self, **settings):
        super().__init__(["weight"], **settings)

    def forward(self, hidden, is_first_microbatch):
        return self.project(hidden)


class LayerNormLinear(Projections):
    def __init__(self, normalization, eps, zero_centered_gamma, **settings):
        super().__init__(["weight"], **settings)
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        vector = functools.partial(
            _parameter, [self.in_features], self.weight.dtype, sequence_parallel=self.sequence_parallel
        )
        self.layer_norm_weight = vector()
        self.layer_norm_bias = vector() if normalization == "LayerNorm" else None

    def forward(self, hidden, is_first_microbatch):
        assert self.layer_norm_bias is None, "computing a LayerNorm has no stand-in"
        return self.project(_normalize(self, hidden, self.layer_norm_weight))


class GroupedLinear(Projections):
    """Megatron does the experts' communication itself."""

    def __init__(self, num_gemms, **settings):
        super().__init__([f"weight{index}" for index in range(num_gemms)], **settings)
        self.num_gemms = num_gemms

    def forward(self, hidden, counts, is_first_microbatch):
        assert not self.use_bias, "adding a bias has no stand-in"
        pairs = zip(hidden.split(counts), self.parameters(), strict=True)
        return torch.cat([functional.linear(tokens, weight) for tokens, weight in pairs])


class DotProductAttention(Layer):
    """Causal, over sequences that are padded at their ends."""

    def __init__(self, softmax_scale, num_attention_heads, tp_size, softmax_type="vanilla", **settings):
        super().__init__()
        self.softmax_scale = softmax_scale
        learnt = softmax_type == "learnable"
        self.softmax_offset = _parameter([num_attention_heads // tp_size], torch.float32) if learnt else None

    def forward(self, query, key, value, attention_mask, attn_mask_type):
        assert self.softmax_offset is None, "attention with sinks has no stand-in"
        by_head = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        mixed = functional.scaled_dot_product_attention(
            *by_head, is_causal=True, scale=self.softmax_scale, enable_gqa=True
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)
