"""The order of an update, its failures, and the ways to reach SGLang."""

import http.client
import json
import os
import signal
import socket
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.utils import MultiprocessingSerializer
from torch.distributed.tensor import Shard, distribute_tensor

import cpu_sglang
import reshard
from checkpoints import Trainer, assert_serves, read, versions, write
from cpu_sglang import ADMIN_KEY, API_KEY, as_noted, needs_1_0, when_tensors_come
from jobs import Job, free_address, run
from reshard.sglang import LOADER, Server, Updater, update_weights
from reshard.sglang._flat import FlatSink
from reshard.sglang._replica import Replica

NORM, UP = "model.norm.weight", "model.layers.3.mlp.up_proj.weight"
BEFORE = ["pause_generation", "update_weight_version", "begin_weight_update"]
AFTER = ["end_weight_update", "flush_cache", "update_weight_version", "continue_generation"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return versions("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="module")
def no_flush(tmp_path_factory):
    """While this file exists, `sharded` fails to flush, as it does when it holds requests."""
    return tmp_path_factory.mktemp("switches") / "no_flush"


@pytest.fixture(scope="module")
def sharded(folders, no_flush):
    def before():
        flush = Scheduler.flush_cache
        Scheduler.flush_cache = lambda *arguments, **keywords: not no_flush.exists() and flush(*arguments, **keywords)

    with cpu_sglang.server(folders[0], tp_size=2, custom_weight_loader=[LOADER], before=before) as running:
        yield running


@pytest.fixture(scope="module")
def stock(folders):
    """It has no loader of ours, and starts with random weights, as under verl."""
    with cpu_sglang.server(folders[0], load_format="dummy", api_key=None) as running:
        yield running


def server(running):
    return Server(running.url, api_key=API_KEY, admin_api_key=ADMIN_KEY)


def update(level, weights, engines, version, asleep=False, **keywords):
    """One update from `weights`, which is a folder or a dictionary."""
    trainer = Trainer([weights] * (version + 1))
    if level == 1:
        return update_weights(trainer.checkpoints[0].items(), engines, version, asleep=asleep, **keywords)
    with Updater(trainer, engines, level=level, **keywords) as updater:
        return updater.update(version, asleep=asleep)


def generate(running, timeout=60):
    request = {
        "input_ids": [5, 6, 7],
        "sampling_params": {"max_new_tokens": 4, "temperature": 0},
        "return_logprob": True,
    }
    return running.http("generate", request, key=API_KEY, timeout=timeout)["meta_info"]


@pytest.mark.parametrize("level", [1, 2, 3])
def test_the_order_of_an_update(sharded, folders, level):
    sharded.requests()
    run(Job(lambda rank: update(level, folders[1], server(sharded), 1), 2))
    assert sharded.requests() == as_noted([*BEFORE, "update_weights_from_tensor", *AFTER])

    sharded.http("release_memory_occupation", {})
    run(Job(lambda rank: update(level, folders[2], server(sharded), 2, asleep=True), 2))
    wake = "resume_memory_occupation"
    assert sharded.requests() == as_noted(
        [*BEFORE[:2], wake, BEFORE[2], "update_weights_from_tensor", AFTER[0], wake, *AFTER[1:]]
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
    assert sharded.requests() == as_noted([*BEFORE, *["update_weights_from_tensor"] * (len(tensors) // 2), *AFTER])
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


@pytest.mark.parametrize("level", [1, 2])
def test_only_cannot_part_what_sglang_joins(sharded, level):
    names = [f"model.layers.0.self_attn.{name}.weight" for name in ("q_a_proj", "kv_a_proj_with_mqa")]

    def train(rank):
        tensors, options = {name: torch.ones(2, 2) for name in names}, reshard.Options(only=names[:1])
        with pytest.raises(reshard.InputError, match=f"needs {names[1]} too"):
            update(level, tensors, server(sharded), 1, validate=False, options=options)

    run(Job(train))


def as_if_started_with(**arguments):
    """Most of these need a GPU, so only what the server says of itself is changed."""

    def call(replica, route, original=Replica._call, **fields):
        reply = original(replica, route, **fields)
        if route != "server_info":
            return reply
        assert arguments.keys() <= reply.keys()
        return reply | arguments

    return mock.patch.object(Replica, "_call", call)


def test_an_obstacle_to_level_3_leads_to_level_2(sharded, folders):
    obstacles = [
        ("device", "xpu", "runs on xpu"),
        ("speculative_algorithm", "EAGLE", "has a draft model"),
        ("enable_eplb", True, "moves experts"),
        ("elastic_ep_backend", "mooncake", "moves experts"),
        ("cpu_offload_gb", 1, "offloads parameters"),
        ("offload_group_size", 2, "offloads parameters"),
    ]

    def train(rank):
        for name, value, why in obstacles:
            with as_if_started_with(**{name: value}):
                with pytest.raises(reshard.InputError, match=f"level 3 cannot be had: .*{why}"):
                    Updater(Trainer(folders), server(sharded), level=3)
                report = update(None, folders[1], server(sharded), 1, check=True)
            assert (report.level, report.checked) == (2, False) and why in report.fallbacks["*"]

    run(Job(train))
    assert_serves(sharded, folders[1])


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


def test_a_server_that_cannot_share_memory_gets_the_bytes_in_the_request(sharded, folders, monkeypatch):
    monkeypatch.setattr(torch.storage, "_load_from_bytes", read)  # Importing Megatron replaces it too.
    for level in (1, 2):
        options = reshard.Options(transport="network")
        run(Job(lambda rank: update(level, folders[level], server(sharded), 1, bucket_megabytes=0.02, options=options)))  # noqa: B023
        assert_serves(sharded, folders[level])


def test_only_the_port_of_sglang_itself_counts_as_sharing_memory(sharded):
    assert server(sharded)._shares_memory()
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        assert not Server(f"127.0.0.1:{tunnel.getsockname()[1]}")._shares_memory()


@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_wrong_model_is_refused_on_every_rank_and_the_server_goes_on(sharded, folders, level):
    good = read(folders[2])
    wrong = {
        NORM: good | {NORM: torch.ones(21, dtype=torch.bfloat16)},
        "up_proj": good | {UP: torch.ones(32, 20, dtype=torch.bfloat16)},
        "value_head": good | {"value_head.weight": torch.ones(2, 20)},
        "gate_up_proj|up_proj": {name: tensor for name, tensor in good.items() if name != UP},
    }

    def train(rank):
        update(level, folders[1], server(sharded), 1)
        for name, checkpoint in wrong.items():
            with pytest.raises(reshard.InputError, match=name) as caught:
                update(level, checkpoint, server(sharded), 2, bucket_megabytes=0.01)
            assert "paused" not in str(caught.value)

    run(Job(train, 2))
    assert sharded.requests()[-1] == "continue_generation"
    assert generate(sharded)["weight_version"] == "1"
    assert_serves(sharded, folders[1])


@pytest.mark.parametrize("level", [1, 2])
def test_whole_tensors_that_are_refused_have_nothing_post_processed(sharded, folders, level):
    def train(rank):
        with pytest.raises(reshard.InputError, match=NORM):
            update(level, read(folders[2]) | {NORM: torch.ones(21)}, server(sharded), 2)

    sharded.requests()
    run(Job(train))
    assert "begin_weight_update" not in sharded.requests()


@needs_1_0
def test_a_refusal_does_not_resume_what_a_dead_trainer_left_open(sharded, folders):
    def train(rank):
        with pytest.raises(reshard.InputError, match=r"left paused.*incomplete"):
            update(2, read(folders[2]) | {NORM: torch.ones(21)}, server(sharded), 2)
        with pytest.raises(reshard.InputError, match="must stay paused"):
            Updater(Trainer(folders), server(sharded)).wake_up()
        assert "continue_generation" not in sharded.requests()
        update(3, folders[1], server(sharded), 1)

    sharded.http("begin_weight_update", {})
    sharded.requests()
    run(Job(train))


@needs_1_0
def test_a_server_that_turns_the_request_down_is_not_waited_for(sharded, folders, monkeypatch):
    monkeypatch.setattr(Replica, "begin", lambda replica: None)  # SGLang takes no tensors without that.

    def train(rank):
        with pytest.raises(reshard.SystemError, match="must run between"):
            update(3, folders[2], server(sharded), 2, options=reshard.Options(timeout=3600))
        monkeypatch.undo()
        update(3, folders[1], server(sharded), 1)

    run(Job(train))


def test_an_incomplete_engine_stays_paused_until_an_update_succeeds(sharded, folders):
    bad = read(folders[1]) | {NORM: torch.ones(21)}

    def train(rank):
        with pytest.raises(reshard.InputError, match=rf"{NORM} is \[21\].*{sharded.url} is left paused.*incomplete"):
            update_weights(iter(bad.items()), server(sharded), 1, bucket_megabytes=0.01)
        # This one writes nothing, and yet must not resume it.
        with pytest.raises(reshard.InputError, match="left paused"):
            update(3, bad, server(sharded), 1)

    sharded.requests()
    run(Job(train, 2))
    assert "continue_generation" not in sharded.requests()
    assert sharded.version() == "incomplete"
    with pytest.raises(TimeoutError):
        generate(sharded, timeout=0.3)
    run(Job(lambda rank: update(3, folders[2], server(sharded), 2)))
    assert generate(sharded)["weight_version"] == "2"


@pytest.mark.parametrize("level", [2, 3])
def test_a_failed_flush_is_a_failed_update(sharded, folders, no_flush, level):
    def train(rank):
        with Updater(Trainer(folders), server(sharded), level=level) as updater:
            with pytest.raises(reshard.SystemError, match=r"flush_cache.*left paused"):
                updater.update(1)
            if rank == 0:
                assert sharded.version() == "incomplete"
                assert "continue_generation" not in sharded.requests()
                no_flush.unlink()
            updater.update(2)

    sharded.requests()
    no_flush.touch()
    run(Job(train, 2))
    assert sharded.version() == "2"
    assert_serves(sharded, folders[2])


def test_an_engine_that_fails_to_resume_keeps_its_new_version(sharded, folders):
    def train(rank):
        with Updater(Trainer(folders), server(sharded)) as updater:
            updater.update(1)
            failing = mock.patch.object(Replica, "_resume", side_effect=reshard.PeerError("no answer"))
            with failing, pytest.raises(reshard.PeerError, match="has whole weights, but may be left paused"):
                updater.update(2)
            updater.wake_up()

    run(Job(train))
    assert sharded.version() == "2"
    assert_serves(sharded, folders[2])


@needs_1_0
def test_an_update_follows_one_that_a_trainer_left_open_or_another_made(sharded, folders):
    def train(rank):
        with Updater(Trainer(folders), server(sharded), options=reshard.Options(timeout=30)) as updater:
            updater.update(1)
            update(3, folders[0], server(sharded), 0)
            sharded.http("begin_weight_update", {})
            updater.update(2)

    run(Job(train))
    assert_serves(sharded, folders[2])


def test_ranks_with_different_tensors_are_told_so(sharded, folders):
    def train(rank):
        with pytest.raises(reshard.InputError, match="ranks 0 and 1 were given different tensors"):
            update_weights(sorted(read(folders[1]).items(), reverse=rank == 1), server(sharded), 1)
        update(1, folders[1], server(sharded), 1)

    run(Job(train, 2))


@needs_1_0
def test_the_loader_survives_a_request_that_is_not_ours(sharded):
    payload = MultiprocessingSerializer.serialize([], output_str=True)
    sharded.http("begin_weight_update", {})
    sharded.http("update_weights_from_tensor", {"serialized_named_tensors": [payload] * 2, "load_format": LOADER})
    assert sharded.http("end_weight_update", {})["success"]


def test_a_server_with_both_keys_and_no_begin_weight_update(sharded, folders):
    """As 0.5.12 answers. tools/test-old-sglang runs the real one."""

    def exchange(client, route, *rest, original=Server._exchange):
        if route.endswith("_weight_update"):
            return 401, ""
        status, text = original(client, route, *rest)
        return status, json.dumps(json.loads(text) | {"version": "0.5.12"}) if route == "server_info" else text

    def train(rank):
        update(1, folders[1], server(sharded), 1)
        with mock.patch.object(Server, "_exchange", exchange):
            replica = Replica(server(sharded))
            replica.greet()
            replica.pause()
            assert replica.recover(resume=True) == ""
            replica.begin()
            replica.end()

    run(Job(train))
    assert sharded.version() == "1"


def test_keys_are_asked_for_and_never_shown(sharded, folders):
    def train(rank):
        texts = []
        for keys, message in [
            (dict(admin_api_key=ADMIN_KEY), "/server_info: api_key is missing or wrong"),
            (dict(api_key=API_KEY), "/pause_generation: admin_api_key"),
            (dict(api_key=API_KEY, admin_api_key=ADMIN_KEY + "!"), "/pause_generation: admin_api_key"),
        ]:
            engine = Server(sharded.url, **keys)
            with pytest.raises(reshard.InputError, match=message) as caught:
                update(3, folders[1], engine, 1)
            assert "paused" not in str(caught.value)
            texts += [repr(engine), str(engine), *traceback.format_exception(caught.value)]
        return "".join(texts)

    for text in run(Job(train, 2))[0]:
        assert API_KEY not in text
        assert ADMIN_KEY not in text


@pytest.mark.parametrize(
    ("url", "key"),
    [("http://user:secret@host", None), ("host:secret", None), ("ftp://host", None), ("host", "secret\n")],
)
def test_a_bad_url_or_key_is_refused_without_being_quoted(url, key):
    with pytest.raises(reshard.InputError) as caught:
        Server(url, api_key=key)
    assert "secret" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_engine_or_checkpoint_is_an_error_on_every_rank(stock, folders, tmp_path):
    nowhere = free_address()

    def train(rank):
        with pytest.raises(reshard.PeerError, match=f"{nowhere} did not answer"):
            Updater(Trainer(folders), nowhere if rank == 1 else None)
        with pytest.raises(reshard.InputError, match="no trainer rank was given an engine"):
            Updater(Trainer(folders), None)
        with pytest.raises(reshard.InputError, match=f"no safetensors checkpoint at {tmp_path}"):
            Updater(Trainer(folders), server(stock), checkpoint=tmp_path)
        update(2, folders[1], server(stock), 1, checkpoint=tmp_path, validate=False)

    run(Job(train, 2))
    assert_serves(stock, folders[1])


@needs_1_0
def test_an_engine_in_the_trainers_process_beside_a_server(sharded, folders, tmp_path):
    def steps(engines, running):
        for level, version in [(3, 1), (3, 2), (2, 1), (1, 2)]:
            update(level, folders[version], engines, version)
            assert_serves(running, folders[version])
            assert_serves(sharded, folders[version])

    def join(rank):
        dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store")), rank=rank, world_size=2)

    def train(rank):
        if rank == 1:
            join(rank)
            return steps(server(sharded), None)
        with cpu_sglang.engine(folders[0], tp_size=2, custom_weight_loader=[LOADER]) as running:
            join(rank)  # Only now, as the engine's ranks are forked from this process.
            steps(running.engine, running)
            assert running.requests() == [*BEFORE, "update_weights_from_tensor", *AFTER] * 4
            assert running.version() == "2"

    run(Job(train, 2, distributed=False))


def test_level_2_assembles_every_group_in_the_one_buffer_that_the_engine_reads(sharded, folders, monkeypatch):
    def train(rank):
        seen, load = [], Replica.load

        def spy(replica, group):
            seen.append((group.flat.data_ptr(), replica.bucket._memory.data_ptr()))
            assert all(tensor.data_ptr() % 64 == 0 for _, tensor in group)
            load(replica, group)

        monkeypatch.setattr(Replica, "load", spy)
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


def test_a_server_that_dies_is_named_on_every_rank_at_once(folders):
    def before():
        when_tensors_come(lambda *_: os.killpg(0, signal.SIGKILL))  # The server's own group.

    def train(rank):
        with pytest.raises(reshard.PeerError, match=f"{running.url} did not answer /update_weights_from_tensor"):
            update(3, folders[1], server(running), 1, options=reshard.Options(timeout=3600))

    with cpu_sglang.server(folders[0], custom_weight_loader=[LOADER], before=before) as running:
        run(Job(train, 2))


def test_the_cache_can_sleep_on_until_the_trainer_has_made_room(sharded, folders):
    last = as_noted(AFTER[:3])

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
