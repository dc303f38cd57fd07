"""The order of an update, and what each level sends."""

import http.client
import json
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import reshard
from checkpoints import MODELS, Trainer, assert_serves, read, write
from jobs import Job, run
from launching import ADMIN_KEY, API_KEY
from reshard.sglang import LOADER, Server, Updater, update_weights
from reshard.sglang._client import SglangClient, routes_of
from reshard.sglang._transfers import FlatSink
from updating import AFTER, BEFORE, NORM, UP, generate, server, update


@pytest.mark.parametrize("level", [1, 2, 3])
def test_the_order_of_an_update(sharded, folders, level):
    sharded.requests()
    run(Job(lambda rank: update(level, folders[1], server(sharded), 1), 2))
    assert sharded.requests() == [*BEFORE, "update_weights_from_tensor", *AFTER]

    sharded.http("release_memory_occupation", {})
    run(Job(lambda rank: update(level, folders[2], server(sharded), 2, asleep=True), 2))
    wake = "resume_memory_occupation"
    assert sharded.requests() == (
        [*BEFORE[:2], wake, BEFORE[2], "update_weights_from_tensor", *AFTER[:-1], wake, AFTER[-1]]
    )
    assert sharded.version() == "2"
    assert_serves(sharded, folders[2])


def test_the_server_generates_from_the_new_weights_and_not_from_its_cache(sharded, folders):
    def train(rank):
        with Updater(Trainer(folders), server(sharded)) as updater:
            answers = []
            for version in (1, 2, 1):
                updater.update(version)
                answers += [generate(sharded), generate(sharded)]
            return answers

    [[answers]] = run(Job(train))
    assert [answer["weight_version"] for answer in answers[::2]] == ["1", "2", "1"]
    assert [answer["cached_tokens"] > 0 for answer in answers] == [False, True] * 3
    first, second, third = (answer["output_token_logprobs"] for answer in answers[::2])
    assert first == third != second


def test_level_1_gathers_dtensors_and_calls_once_for_each_group(sharded, folders):
    tensors = {name: tensor for name, tensor in read(folders[1]).items() if ".up_proj." in name}
    size = tensors[UP].nbytes

    def train(rank):
        mesh = dist.init_device_mesh("cpu", (2,))
        named = ((name, distribute_tensor(t, mesh, [Shard(0)])) for name, t in tensors.items())
        update(1, read(folders[1]) | {name: -t for name, t in tensors.items()}, server(sharded), 0)
        dist.barrier()
        if rank == 0:
            sharded.requests()
        options = reshard.Options(only=list(tensors))
        update_weights(named, server(sharded), 1, bucket_megabytes=2 * size / 2**20, options=options)

    run(Job(train, 2))
    assert sharded.requests() == [*BEFORE, *["update_weights_from_tensor"] * (len(tensors) // 2), *AFTER]
    assert_serves(sharded, folders[1])


@pytest.mark.parametrize("kind", [list, iter])
def test_level_1_sends_only_what_is_named(sharded, folders, tmp_path, kind):
    new = read(folders[2]) | {"value_head.weight": torch.ones(2)}

    def send(*only):
        update_weights(kind(new.items()), server(sharded), 2, options=reshard.Options(only=only))

    def train(rank):
        update(1, folders[1], server(sharded), 1)
        with pytest.raises(reshard.InputError, match="'only' has absent, but the trainer does not") as caught:
            send(UP, "absent")
        assert "paused" not in str(caught.value)
        send(NORM)

    run(Job(train, 2))
    config = json.loads((folders[1] / "config.json").read_text())
    assert_serves(sharded, write(tmp_path / "mixed", config, read(folders[1]) | {NORM: new[NORM]}))


def as_if_started_with(**arguments):
    """Most of these need a GPU, so only what the server says of itself is changed."""

    def call(replica, route, original=SglangClient._call, **fields):
        reply = original(replica, route, **fields)
        if route != "server_info":
            return reply
        assert arguments.keys() <= reply.keys()
        return reply | arguments

    return mock.patch.object(SglangClient, "_call", call)


def test_an_obstacle_to_level_3_leads_to_level_2(sharded, folders):
    unsupported = [
        ("device", "xpu", "runs on xpu"),
        ("speculative_algorithm", "EAGLE", "has a draft model"),
        ("enable_eplb", True, "moves experts"),
        ("elastic_ep_backend", "mooncake", "moves experts"),
        ("cpu_offload_gb", 1, "offloads parameters"),
        ("offload_group_size", 2, "offloads parameters"),
    ]

    def train(rank):
        for name, value, why in unsupported:
            with as_if_started_with(**{name: value}):
                with pytest.raises(reshard.InputError, match=rf"level=3\) cannot be had: .*{why}"):
                    Updater(Trainer(folders), server(sharded), level=3)
                report = update(None, folders[1], server(sharded), 1, check=True)
            assert (report.level, report.checked) == (2, False) and why in report.fallbacks["*"]

    run(Job(train))
    assert_serves(sharded, folders[1])


def test_an_argument_that_is_no_longer_reported_leads_to_level_2(sharded, folders):
    def call(replica, route, original=SglangClient._call, **fields):
        return {name: value for name, value in original(replica, route, **fields).items() if name != "enable_eplb"}

    def train(rank):
        with mock.patch.object(SglangClient, "_call", call):
            report = update(None, folders[1], server(sharded), 1)
        assert report.level == 2 and "does not report its argument enable_eplb" in report.fallbacks["*"]

    run(Job(train))


@pytest.mark.parametrize(
    "arguments",
    [{"quantization": "fp8"}, {"json_model_override_args": '{"quantization_config": {"quant_method": "fp8"}}'}],
)
def test_a_server_that_comes_back_quantized_gets_no_whole_tensors(sharded, folders, arguments):
    def train(rank):
        with Updater(Trainer(folders), server(sharded), level=2, validate=False) as updater:
            sharded.requests()
            with as_if_started_with(**arguments), pytest.raises(reshard.InputError, match="quantized its weights"):
                updater.update(1)

    run(Job(train))
    assert sharded.requests() == []


@pytest.mark.parametrize(
    ("has_experts", "arguments", "reason"),
    [
        (False, {"attention_backend": "intel_amx"}, "AMX"),
        (True, {"attention_backend": "aiter"}, "AITER"),
        (True, {"device": "npu"}, "the device npu"),
        (True, {"moe_runner_backend": "flashinfer_trtllm"}, "the MoE backend flashinfer_trtllm"),
        (True, {"moe_runner_backend": "triton"}, None),
        (False, {"moe_runner_backend": "flashinfer_trtllm", "attention_backend": "aiter"}, None),
    ],
)
def test_whole_tensors_are_refused_unless_each_layer_is_repacked_once(sharded, has_experts, arguments, reason):
    def check(has_sessions, only):
        with as_if_started_with(**arguments):
            client = SglangClient(routes_of(server(sharded)), reshard.Options(only=only))
        client._features = replace(client._features, has_sessions=has_sessions)
        client.check_takes_whole_tensors(MODELS / ("qwen3_moe" if has_experts else "qwen3"))

    check(True, None)
    for has_sessions, only, remedy in (False, None, "upgrade it"), (True, [NORM], "send them all"):
        with pytest.raises(reshard.InputError, match=f"for {reason}, .*{remedy}") if reason else nullcontext():
            check(has_sessions, only)


def test_replicas_get_the_highest_level_that_all_have(sharded, stock, folders):
    def train(rank):
        # One is named by every rank, and the other by one alone.
        engines = [server(sharded)] + [Server(stock.url, admin_api_key=ADMIN_KEY)] * (rank == 1)
        with pytest.raises(reshard.InputError, match=f"not started with --custom-weight-loader {LOADER}"):
            Updater(Trainer(folders), engines, level=3)
        with Updater(Trainer(folders), engines, bucket_megabytes=0.01) as updater:
            for version in (1, 2):
                report = updater.update(version)
                assert report.level == 2
                assert stock.url in report.fallbacks["*"]
                assert_serves(sharded, folders[version])
                assert_serves(stock, folders[version])

    sharded.requests()
    run(Job(train, 3))
    assert sharded.requests().count("flush_cache") == 2


def test_level_2_assembles_every_group_in_the_one_buffer_that_the_engine_reads(sharded, folders, monkeypatch):
    def train(rank):
        seen, load = [], SglangClient.load

        def spy(replica, group):
            seen.append((group.flat.data_ptr(), replica.bucket._memory.data_ptr()))
            assert all(tensor.data_ptr() % 64 == 0 for _, tensor in group)
            load(replica, group)

        monkeypatch.setattr(SglangClient, "load", spy)
        before = set(Path("/dev/shm").glob(f"torch_{os.getpid()}_*"))
        with Updater(Trainer(folders), server(sharded), level=2, bucket_megabytes=0.02) as updater:
            updater.update(1)
            updater.update(2)
            assert len(set(Path("/dev/shm").glob(f"torch_{os.getpid()}_*")) - before) == 1
        assert set(Path("/dev/shm").glob(f"torch_{os.getpid()}_*")) == before
        return seen

    [[seen]] = run(Job(train))
    assert len(seen) > 4
    assert len({address for pair in seen for address in pair}) == 1


def test_the_cache_can_sleep_on_until_the_trainer_has_made_room(sharded, folders):
    last = AFTER[:3]

    def train(rank):
        with Updater(Trainer(folders), server(sharded)) as updater:
            updater.update(1, asleep=True, resume=False)
            assert sharded.requests()[-len(last) :] == last
            updater.wake_up()
            assert sharded.requests() == ["resume_memory_occupation", "continue_generation"]

    sharded.http("release_memory_occupation", {})
    run(Job(train))
    assert generate(sharded)["weight_version"] == "1"


def test_a_request_in_flight_is_aborted_and_never_sees_two_versions(sharded, folders):
    def train(rank):
        settings = {"max_new_tokens": 50, "ignore_eos": True}
        body = json.dumps({"input_ids": [5], "sampling_params": settings, "stream": True})
        connection = http.client.HTTPConnection(sharded.url.removeprefix("http://"))
        with Updater(Trainer(folders), server(sharded)) as updater:
            updater.update(1)
            sharded.http("slow_down", {"forward_sleep_time": 0.2})
            connection.request(
                "POST", "/generate", body, {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
            )
            response = connection.getresponse()
            response.readline()  # The first token.
            updater.update(2)
            sharded.http("slow_down", {"forward_sleep_time": None})
        return json.loads(response.read().split(b"data: ")[-2])["meta_info"]

    [[last]] = run(Job(train))
    assert (last["finish_reason"]["type"], last["weight_version"]) == ("abort", "1")
    assert generate(sharded)["weight_version"] == "2"


def test_level_2_keeps_together_what_sglang_joins():
    names = [f"model.layers.0.self_attn.{name}.weight" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")]
    offer = reshard.Offer(dict.fromkeys(names, reshard.TensorInfo((2, 2), torch.float32)))
    buffers = FlatSink(None, None).describe(offer)
    assert [(b.name, b.with_previous) for b in buffers] == [(names[0], False), (names[2], True), (names[1], False)]
