"""Starts vLLM and a trainer, and has vLLM generate."""

import importlib
import tempfile
import uuid

import torch.distributed as dist
import vllm

import jobs
from training import FRESH, PROMPT, STALE, Sample

SETTINGS = dict(
    dtype="float32",
    max_model_len=1024,
    max_num_seqs=8,
    enable_sleep_mode=True,
    enforce_eager=True,
    worker_extension_cls="probe.Probe",
)


def run_ranks(function, ranks=2):
    """Calls `function(rank, join)`. `join()` makes the process group, which a forked engine must not inherit."""

    def run(rank):
        function(rank, lambda: dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks))

    # Once, for all the processes that are forked.
    importlib.import_module("vllm.plugins").load_general_plugins()
    for name in "entrypoints.llm", "v1.engine.async_llm", "v1.worker.cpu_worker", "model_executor.models.qwen3_moe":
        importlib.import_module(f"vllm.{name}")
    with tempfile.TemporaryDirectory() as folder:
        jobs.run(jobs.Job(run, ranks, distributed=False), seconds=900)


def sampling(tokens):
    return vllm.SamplingParams(max_tokens=tokens, logprobs=0, ignore_eos=True, seed=0, detokenize=False)


def sample_of(output):
    (made,) = output.outputs
    tokens = list(made.token_ids)
    return Sample(
        PROMPT, tokens, [choices[token].logprob for token, choices in zip(tokens, made.logprobs, strict=True)]
    )


def generate(llm):
    return sample_of(llm.generate({"prompt_token_ids": PROMPT}, sampling(8), use_tqdm=False)[0])


def stream(engine, tokens):
    """Of an AsyncLLM. Each output has all the tokens so far."""
    return engine.generate({"prompt_token_ids": PROMPT}, sampling(tokens), uuid.uuid4().hex)


async def generate_async(engine):
    return sample_of([output async for output in stream(engine, 8)][-1])


def assert_goes_on_with_new_weights(trainer, sample):
    """For a request that an update has kept. Its later tokens are right only if its KV cache was computed again."""
    gaps = trainer.gaps(sample)
    assert gaps.max() > STALE and gaps[-4:].max() < FRESH, gaps
