"""Updates that are refused or fail, and the state in which they leave the server."""

import os
import signal

import pytest
import torch
from sglang.srt.utils import MultiprocessingSerializer

import launching
import reshard
from checkpoints import Trainer, assert_serves, read
from jobs import Job, run
from launching import when_tensors_come
from reshard.sglang import LOADER, Updater, update_weights
from reshard.sglang._client import SglangClient
from updating import NORM, UP, generate, server, update


@pytest.mark.parametrize("level", [1, 2])
def test_only_cannot_part_what_sglang_joins(sharded, level):
    names = [f"model.layers.0.self_attn.{name}.weight" for name in ("q_a_proj", "kv_a_proj_with_mqa")]

    def train(rank):
        tensors, options = {name: torch.ones(2, 2) for name in names}, reshard.Options(only=names[:1])
        with pytest.raises(reshard.InputError, match=f"needs {names[1]} too"):
            update(level, tensors, server(sharded), 1, validate=False, options=options)

    run(Job(train))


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


def test_a_server_that_turns_the_request_down_is_not_waited_for(sharded, folders, monkeypatch):
    monkeypatch.setattr(SglangClient, "_open_session", lambda client: True)  # SGLang takes no tensors without that.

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


def test_the_loader_survives_a_request_that_is_not_ours(sharded):
    payload = MultiprocessingSerializer.serialize([], output_str=True)
    sharded.http("begin_weight_update", {})
    sharded.http("update_weights_from_tensor", {"serialized_named_tensors": [payload] * 2, "load_format": LOADER})
    assert sharded.http("end_weight_update", {})["success"]


def test_a_server_that_dies_is_named_on_every_rank_at_once(folders):
    def before():
        when_tensors_come(lambda *_: os.killpg(0, signal.SIGKILL))  # The server's own group.

    def train(rank):
        with pytest.raises(reshard.PeerError, match=f"{running.url} did not answer /update_weights_from_tensor"):
            update(3, folders[1], server(running), 1, options=reshard.Options(timeout=3600))

    with launching.server(folders[0], custom_weight_loader=[LOADER], before=before) as running:
        run(Job(train, 2))
