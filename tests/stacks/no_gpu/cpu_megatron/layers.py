"""TransformerEngine's layers in plain PyTorch, with its names and attributes for the parameters."""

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


class Projections(Layer):
    def __init__(self, names, *, in_features, out_features, bias, parallel_mode, tp_size, tp_group, **settings):
        super().__init__()
        if bias:
            raise NotImplementedError("a bias has no stand-in")
        self.use_bias, self.parallel_mode, self.tp_size, self.tp_group = bias, parallel_mode, tp_size, tp_group
        self.sequence_parallel = settings["sequence_parallel"] and tp_size > 1
        shape, cut = [out_features, in_features], int(parallel_mode == "row")
        shape[cut] //= tp_size
        self.out_features, self.in_features = shape
        for name in names:
            attributes = dict(tensor_model_parallel=True, partition_dim=cut, partition_stride=1)
            setattr(self, name, _parameter(shape, settings["params_dtype"], **attributes))
            setattr(self, name.replace("weight", "bias"), torch.empty(0))

    def project(self, hidden):
        from megatron.core.tensor_parallel import mappings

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
        if normalization != "RMSNorm":
            raise NotImplementedError(f"{normalization} has no stand-in")
        self.eps, self.zero_centered_gamma, self.layer_norm_bias = eps, zero_centered_gamma, None
        self.layer_norm_weight = _parameter(
            [self.in_features], self.weight.dtype, sequence_parallel=self.sequence_parallel
        )

    def forward(self, hidden, is_first_microbatch):
        return self.project(_normalize(self, hidden, self.layer_norm_weight))


class GroupedLinear(Projections):
    """Megatron does the experts' communication itself."""

    def __init__(self, num_gemms, **settings):
        super().__init__([f"weight{index}" for index in range(num_gemms)], **settings)
        self.num_gemms = num_gemms

    def forward(self, hidden, counts, is_first_microbatch):
        pairs = zip(hidden.split(counts), self.parameters(), strict=True)
        return torch.cat([functional.linear(tokens, weight) for tokens, weight in pairs])


class DotProductAttention(Layer):
    """Causal, over sequences that are padded at their ends."""

    def __init__(self, softmax_scale, **settings):
        super().__init__()
        self.softmax_scale = softmax_scale

    def forward(self, query, key, value, attention_mask, attn_mask_type):
        by_head = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        mixed = functional.scaled_dot_product_attention(
            *by_head, is_causal=True, scale=self.softmax_scale, enable_gqa=True
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)
