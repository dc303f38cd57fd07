"""The ways to reach SGLang: addresses, keys, shared memory, and an engine in this process."""

import os
import signal
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from sglang.srt.managers.io_struct import SlowDownReqInput

import launching
import reshard
from checkpoints import Trainer, assert_serves, read
from jobs import Job, free_address, run
from launching import ADMIN_KEY, API_KEY
from reshard.sglang import LOADER, Server, Updater
from reshard.sglang._client import routes_of
from updating import AFTER, BEFORE, server, update


def test_a_server_that_cannot_share_memory_gets_the_bytes_in_the_request(sharded, folders, monkeypatch):
    monkeypatch.setattr(torch.storage, "_load_from_bytes", read)  # Importing Megatron replaces it too.
    for level in (1, 2):
        options = reshard.Options(transport="network")
        run(Job(lambda rank: update(level, folders[level], server(sharded), 1, bucket_megabytes=0.02, options=options)))  # noqa: B023
        assert_serves(sharded, folders[level])


def test_only_the_port_of_sglang_itself_counts_as_sharing_memory(sharded):
    assert routes_of(server(sharded)).shares_memory(60)
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        assert not routes_of(f"127.0.0.1:{tunnel.getsockname()[1]}").shares_memory(60)


@pytest.mark.parametrize("keys", [{}, dict(api_key=None)], ids=["both keys", "the admin's alone"])
def test_routes_are_found_whatever_the_keys(sharded, stock, keys):
    client = Server((stock if keys else sharded).url, **dict(api_key=API_KEY, admin_api_key=ADMIN_KEY) | keys)
    routes = "begin_weight_update", "ready", "a_route_of_a_later_release"
    assert [routes_of(client).has(route, 60) for route in routes] == [True, True, False]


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
        with launching.engine(folders[0], tp_size=2, custom_weight_loader=[LOADER]) as running:
            join(rank)  # Only now, as the engine's ranks are forked from this process.
            steps(running.engine, running)
            assert running.requests() == [*BEFORE, "update_weights_from_tensor", *AFTER] * 4
            assert running.version() == "2"

    run(Job(train, 2, distributed=False))


def test_an_engine_that_generates_on_another_thread_and_then_freezes(folders):
    def train(rank):
        with launching.engine(folders[0], custom_weight_loader=[LOADER]) as running, ThreadPoolExecutor() as pool:
            engine = running.engine
            engine.loop.run_until_complete(engine.tokenizer_manager.slow_down(SlowDownReqInput(forward_sleep_time=0.5)))
            updater = Updater(Trainer(folders), engine)
            answer = pool.submit(
                engine.generate, input_ids=[5], sampling_params=dict(max_new_tokens=50, ignore_eos=True)
            )
            launching.wait_until(lambda: engine.tokenizer_manager.rid_to_state, "the request to start")
            updater.update(1)  # That thread leaves the engine's event loop as soon as its request is aborted.
            assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
            assert_serves(running, folders[1])

            for pid in engine.get_all_child_pids():
                os.kill(pid, signal.SIGSTOP)
            with pytest.raises(reshard.PeerError, match=r"the sglang\.Engine did not answer .* within 0\.5 s"):
                Updater(Trainer(folders), engine, options=reshard.Options(timeout=0.5))

    run(Job(train, distributed=False))
