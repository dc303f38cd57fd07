"""How the tests start SGLang, and what they ask of it."""

import cpu_sglang
from reshard.sglang import LOADER
from sglang_updater import probe

ARGUMENTS = cpu_sglang.ARGUMENTS | dict(
    custom_weight_loader=[LOADER, probe.LOADER],
    dtype="float32",
    enable_memory_saver=True,
    log_level="warning",
    max_running_requests=4,
    max_total_tokens=2048,
    skip_server_warmup=True,
    skip_tokenizer_init=True,
)
LONG = 900  # Tokens of a request that is still running when an update comes.


def request(prompt, tokens=8):
    return dict(input_ids=prompt, sampling_params=dict(max_new_tokens=tokens, ignore_eos=True), return_logprob=True)


def made(answer):
    """The tokens of an answer, and their log-probabilities."""
    log_probabilities, tokens, _ = zip(*answer["meta_info"]["output_token_logprobs"], strict=True)
    return list(tokens), list(log_probabilities)
