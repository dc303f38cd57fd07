"""vLLM's compiled CPU kernels, in PyTorch. There are none for speculative decoding or logit biases."""

import importlib.util
import itertools

import torch
from torch.nn import functional

_wrappers = importlib.import_module(
    "vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops"
)


def compiled(function):
    setattr(torch.ops._C, function.__name__, function)


def wrapped(function):
    """For a kernel whose Python wrapper differs less between releases than it does."""
    setattr(_wrappers, function.__name__, function)


def _requests(states, starts):
    """For each request of a batch: its row in the batch, its row in the runner's state, and its tokens in the batch."""
    spans = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
    return zip(itertools.count(), states.tolist(), spans)


def _slots(blocks, positions, block_size):
    return blocks[positions // block_size].long() * block_size + positions % block_size


@compiled
def gelu_tanh_and_mul(output, hidden):
    gate, up = hidden.chunk(2, -1)
    output.copy_(functional.gelu(gate, approximate="tanh") * up)


@compiled
def init_cpu_memory_env(nodes):
    pass


# Attention. A cache is [block, head, token, channel].


@wrapped
def cpu_attn_get_scheduler_metadata(**_):
    return None


@wrapped
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    rows = torch.where(slots >= 0)[0]
    blocks, tokens = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[blocks, :, tokens], value_cache[blocks, :, tokens] = key[rows], value[rows]


@wrapped
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **others
):
    assert others["causal"] and not others["softcap"] and others["s_aux"] is None and others["alibi_slopes"] is None
    block_size = key_cache.shape[2]
    for row, length, span in _requests(seq_lens, query_start_loc):
        positions = torch.arange(length)
        blocks, tokens = block_table[row, positions // block_size].long(), positions % block_size
        distance = positions[length - (span.stop - span.start) :, None] - positions
        is_seen = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        inputs = query[span], key_cache[blocks, :, tokens], value_cache[blocks, :, tokens]
        heads_first = [one.transpose(0, 1).float() for one in inputs]
        result = functional.scaled_dot_product_attention(*heads_first, is_seen, scale=scale, enable_gqa=True)
        output[span] = result.transpose(0, 1).reshape(output[span].shape)


# Experts. As on a GPU, packing keeps their shape, and spoils them if it runs twice or not at all.


@compiled
def prepack_moe_weight(weight, output, isa):
    output.copy_(weight.roll(1, dims=-1))


@compiled
def cpu_fused_moe(output, hidden, w13, w2, w13_bias, w2_bias, weights, chosen, is_weighted, activation, isa):
    assert activation == "silu" and w13_bias is None and w2_bias is None and not is_weighted
    total = torch.zeros(hidden.shape, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, choices = torch.where(chosen == expert)
        gate, up = functional.linear(hidden[tokens].float(), w13[expert].roll(-1, dims=-1).float()).chunk(2, dim=-1)
        down = functional.linear(functional.silu(gate) * up, w2[expert].roll(-1, dims=-1).float())
        total.index_add_(0, tokens, down * weights[tokens, choices, None])
    output.copy_(total)


# The bookkeeping of the first model runner.


@compiled
def compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size):
    for row, _, span in _requests(starts[:-1], starts):
        slots[span] = _slots(table[row], positions[span], block_size)


# That of the second.


@wrapped
def gather_block_table_cpu(table, output, states, block_counts, padded_rows):
    output[: len(states)] = table[states.long()]


@wrapped
def compute_slot_mapping_cpu(table, slots, states, starts, positions, block_size, is_enabled, padding):
    slots[:] = padding
    if is_enabled:
        for _, state, span in _requests(states, starts):
            slots[span] = _slots(table[state], positions[span], block_size)


@wrapped
def prepare_prefill_inputs_cpu(input_ids, next_tokens, states, starts, tokens, prefill_lengths, computed):
    for _, state, span in _requests(states, starts):
        begin = int(computed[state])
        end = begin + span.stop - span.start
        if begin < prefill_lengths[state]:
            input_ids[span] = tokens[state, begin:end]
        if end < prefill_lengths[state]:
            next_tokens[..., state] = tokens[state, end]


@wrapped
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for row, state, span in _requests(states, starts):
        lengths[row] = computed[state] + span.stop - span.start
        positions[span] = torch.arange(int(computed[state]), int(lengths[row]))


@wrapped
def combine_sampled_and_draft_tokens_cpu(input_ids, states, last_sampled, starts, lengths, prefill_lengths, *_):
    rows, states = len(states), states.long()
    ends = starts[1 : rows + 1].long() - 1
    is_decoding = lengths[:rows] > prefill_lengths[states]
    input_ids[ends[is_decoding]] = last_sampled[states[is_decoding]].flatten().to(input_ids.dtype)
    return ends


@wrapped
def post_update_cpu(states, computed, last_sampled, histogram, sampled, counts, rejected, starts, tokens, lengths):
    for row, state in enumerate(states.tolist()):
        if state >= 0:
            computed[state] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]
            for token in sampled[row, : counts[row]].tolist():
                tokens[state, lengths[state]] = last_sampled[state] = token
                lengths[state] += 1
                if histogram is not None:
                    histogram[state, token] += 1


@wrapped
def get_prompt_logprobs_token_ids_cpu(count, starts, states, computed, tokens):
    following = torch.zeros(count, dtype=torch.int64)
    for _, state, span in _requests(states, starts):
        following[span] = tokens[state, computed[state] + 1 :][: span.stop - span.start]
    return following


@wrapped
def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, applies_temperature, *_):
    def sample(row, state, position):
        if temperatures[state] == 0:
            return int(row.argmax())
        generator = torch.Generator().manual_seed((int(seeds[state]) * 1_000_003 + position) % 2**63)
        scaled = row.float() / (temperatures[state] if applies_temperature else 1)
        return int(torch.multinomial(scaled.softmax(-1), 1, generator=generator))

    return torch.tensor(list(map(sample, logits, states.tolist(), positions.tolist())), dtype=torch.int64)
