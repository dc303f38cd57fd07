"""Staged updates, audits, engines with no weights, and engines that die."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import launching
import reshard
from checkpoints import Trainer, assert_serves, read, write
from jobs import Job, run
from launching import when_tensors_come
from reshard._engines import TracedSink
from reshard._transfer.link import EngineLink
from reshard._transfer.staged_shards import StagedShards
from reshard._transfer.staging import StagedSink
from reshard.sglang import LOADER, Updater
from reshard.sglang._client import SglangClient
from updating import AFTER, BEFORE, NORM, generate, server, update

CALL = [*BEFORE, "update_weights_from_tensor"]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """While this folder has a file with the name of a sink's class, rank 1 fails to commit in that."""
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def running(folders, faults):
    def before():
        for kind in (StagedSink, TracedSink):

            def commit(sink, version, kind=kind, original=kind.commit):
                assert dist.get_rank() == 0 or not (faults / kind.__name__).exists(), "a fault"
                original(sink, version)

            kind.commit = commit

        def listen(link, session, seconds, original=EngineLink._listen):
            if seconds and (faults / "impatient").exists():
                seconds = 0.05
                with (faults / "waits").open("a") as file:
                    file.write(str(dist.get_rank()))
            original(link, session, seconds)

        def apply(shards, live, original=StagedShards._write_changes):
            with (faults / "patched").open("a") as file:
                print(is_patched := original(shards, live), file=file)
            return is_patched

        EngineLink._listen, StagedShards._write_changes = listen, apply

    with launching.server(folders[0], tp_size=2, custom_weight_loader=[LOADER], before=before) as started:
        yield started


@pytest.fixture(scope="module")
def spare(folders):
    with launching.server(folders[0], custom_weight_loader=[LOADER]) as started:
        yield started


def test_a_staged_update_arrives_while_the_engine_serves(running, folders):
    def still_serves(replica, pause=SglangClient.pause):
        assert running.requests() == []
        assert generate(running)["output_token_logprobs"] == old
        pause(replica)

    def train(rank):
        nonlocal old
        with Updater(Trainer(folders), server(running), staged=True, check=True) as updater:
            if rank == 0:
                running.requests()
            assert updater.update(1).checked
            assert_serves(running, folders[1])
            if rank == 0:
                # Connecting holds it still for a moment, and flushes nothing.
                connecting = [CALL[0], *CALL[2:], "end_weight_update", "continue_generation"]
                assert running.requests() == [*connecting, *CALL, *AFTER]
                generate(running)
                old = generate(running)["output_token_logprobs"]
            with mock.patch.object(SglangClient, "pause", still_serves):
                assert updater.update(2).pause > 0
            if rank == 0:
                assert running.requests() == [*CALL, *AFTER]
                assert generate(running)["output_token_logprobs"] != old

    old = None
    run(Job(train, 2))
    assert running.version() == "2"
    assert_serves(running, folders[2])


def test_a_staged_delta_swaps_in_only_the_changes(running, folders, faults, tmp_path):
    tensors = read(folders[1])
    for tensor in tensors.values():
        tensor.view(-1)[0] += 1
    nudged = write(tmp_path / "nudged", json.loads((folders[1] / "config.json").read_text()), tensors)

    def train(rank):
        steps = [folders[1], nudged, folders[2]]
        with Updater(Trainer(steps), server(running), staged=True, options=reshard.Options(delta=True)) as updater:
            sizes = []
            for version, folder in enumerate(steps):
                (faults / "patched").write_text("")
                sizes.append(updater.update(version).bytes_sent)
                assert (faults / "patched").read_text().split() == ["True"] * 2 or folder != nudged
                assert updater.audit().version == version
                assert_serves(running, folder)
        assert sizes[1] < sizes[0] / 4

    run(Job(train))


def test_a_staged_engine_waits_longer_than_the_timeout_and_wakes_from_sleep(running, folders, faults):
    def train(rank):
        with Updater(Trainer(folders), server(running), staged=True) as updater:
            updater.update(1, asleep=True)
            waits.write_text("")
            launching.wait_until(lambda: min(map(waits.read_text().count, "01")) > 2, "each rank's wait to run out")
            assert updater.update(2).connect == 0

    waits = faults / "waits"
    (faults / "impatient").touch()  # Only the wait for an update is cut short, so a slow machine fails nothing.
    running.http("release_memory_occupation", {})
    try:
        run(Job(train))
    finally:
        (faults / "impatient").unlink()
    assert generate(running)["weight_version"] == "2"
    assert_serves(running, folders[2])


@pytest.mark.parametrize(("staged", "fault"), [(True, "StagedSink"), (True, "TracedSink"), (False, "TracedSink")])
def test_a_failure_is_repaired_by_the_next_update(running, folders, faults, staged, fault):
    def train(rank):
        with Updater(Trainer(folders), server(running), staged=staged) as updater:
            updater.update(1)
            running.requests()
            (faults / fault).touch()
            with pytest.raises(reshard.SystemError, match="a fault") as caught:
                updater.update(2)
            (faults / fault).unlink()
            if fault == "StagedSink":
                assert running.requests() == [] and "paused" not in str(caught.value)
                assert generate(running)["weight_version"] == "1"
                assert_serves(running, folders[1])
            else:
                assert "is left paused, and its weights are incomplete" in str(caught.value)
                assert running.version() == "incomplete" and "continue_generation" not in running.requests()
                with pytest.raises(reshard.InputError, match="has no weights"):
                    update(3, folders[2], server(running), 2, options=reshard.Options(only=[NORM]))
            updater.update(2)

    run(Job(train))
    assert generate(running)["weight_version"] == "2"
    assert_serves(running, folders[2])


@pytest.mark.parametrize("settings", [{}, {"staged": True}, {"check": True}], ids=["plain", "staged", "checked"])
def test_an_audit_reads_the_live_weights(running, folders, settings):
    def train(rank):
        with Updater(Trainer(folders), server(running), **settings) as updater:
            updater.update(1)
            audit = updater.audit()
            assert audit.version == 1
            assert not audit.skipped
            assert audit.bytes >= sum(tensor.nbytes for tensor in read(folders[1]).values())
            assert_serves(running, folders[1])
            wrong = read(folders[1])
            wrong[NORM][3] += 1
            update(2, wrong, server(running), 1)
            with pytest.raises(reshard.SystemError, match=f"{running.url}: .*{NORM}.*left paused.*incomplete"):
                updater.audit()
            updater.update(1)
            assert updater.audit().version == 1

    run(Job(train, 2))
    assert generate(running)["weight_version"] == "1"


def test_an_audit_leaves_the_users_own_pause_alone(running, folders):
    def train(rank):
        with Updater(Trainer(folders), server(running)) as updater:
            updater.update(1)
            running.http("pause_generation", {"mode": "in_place"})
            running.requests()
            assert updater.audit().version == 1
            assert running.requests() == [*CALL[2:], "end_weight_update"]
            running.http("continue_generation", {})
            updater.audit()
            assert running.requests()[-1] == "continue_generation"

            client = updater._coordinator.replicas[0].client  # As if it were a release that does not tell of a pause.
            client._features = replace(client._features, tells_of_pause=False)
            running.http("pause_generation", {"mode": "in_place"})
            running.requests()
            assert updater.audit().version == 1
            assert "continue_generation" not in running.requests()
            running.http("continue_generation", {})
            assert updater.audit().version == 1

    run(Job(train))


@pytest.mark.parametrize("is_old", [False, True], ids=["1.0", "as if 0.5"])
def test_an_update_of_sleeping_engines_can_be_repeated(running, spare, folders, faults, is_old):
    def read_arguments(replica, original=SglangClient._read_arguments):
        original(replica)
        replica._features = replace(replica._features, can_wake_twice=not is_old)

    def wakings():
        return [engine.requests().count("resume_memory_occupation") for engine in (running, spare)]

    def sleep():
        for engine in running, spare:
            engine.http("release_memory_occupation", {})
        wakings()

    def train(rank):
        SglangClient._read_arguments = read_arguments
        with Updater(Trainer(folders), [server(running), server(spare)]) as updater:
            sleep()
            (faults / "TracedSink").touch()
            with pytest.raises(reshard.SystemError, match="1 of the 2 engines now have version 1"):
                updater.update(1, asleep=True)
            (faults / "TracedSink").unlink()
            assert wakings() == [1, 2]
            if not is_old:  # Whatever has been put to sleep again is woken.
                sleep()
            updater.update(1, asleep=True)
            assert wakings() == ([1, 0] if is_old else [2, 2])  # 0.5 dies of being woken twice.
            sleep()
            updater.update(1, asleep=True)
            assert wakings() == [2, 2]

    run(Job(train))
    assert [generate(engine)["weight_version"] for engine in (running, spare)] == ["1", "1"]


@pytest.mark.parametrize("staged", [False, True])
def test_only_repairs_an_engine_if_it_names_all_that_the_engine_holds(running, folders, staged):
    def send(version, only):
        options = reshard.Options(only=only)
        with Updater(Trainer(folders), server(running), staged=staged, options=options) as updater:
            updater.update(version)

    def train(rank):
        send(1, None)
        # The ranks know nothing of this failure.
        with mock.patch.object(SglangClient, "flush", side_effect=OSError), pytest.raises(reshard.SystemError):
            send(1, [NORM])
        with pytest.raises(reshard.InputError, match=r"has no weights.* is left paused"):
            send(2, [NORM])
        assert running.version() == "incomplete"
        send(2, list(read(folders[2])))

    run(Job(train))
    assert generate(running)["weight_version"] == "2"
    assert_serves(running, folders[2])


@pytest.mark.parametrize("level", [1, 2, 3])
def test_an_engine_with_no_weights_needs_them_all(folders, level):
    options = reshard.Options(only=[NORM])
    norm = {NORM: read(folders[2])[NORM]}

    def update_the_norm(**keywords):
        update(level, norm if level == 1 else folders[2], server(empty), 2, options=options, **keywords)

    def train(rank):
        refusal = "has no weights" if level == 3 else "has no version"
        with pytest.raises(reshard.InputError, match=refusal):
            update_the_norm()
        assert level == 3 or empty.requests() == []
        update(level, folders[1], server(empty), 1)
        update_the_norm()
        with pytest.raises(reshard.InputError, match=refusal):
            update_the_norm(asleep=True)
        assert empty.version() == ("incomplete" if level == 3 else "2")

    with launching.server(folders[0], load_format="dummy", weight_version="0", custom_weight_loader=[LOADER]) as empty:
        run(Job(train))
        assert torch.equal(empty.tensors()[0][NORM], norm[NORM])


@pytest.mark.parametrize(("level", "staged"), [(1, False), (3, False), (3, True)])
def test_a_dead_replica_does_not_stop_the_other_and_can_come_back(running, folders, tmp_path, level, staged):
    port = launching.free_port()

    def die_when_called():
        when_tensors_come(lambda *_: os.killpg(0, signal.SIGKILL))  # The server's own group.

    def train(rank):
        # One dies in the midst of an update, and is then not there for the next.
        engines = [server(running)] + [server(doomed)] * (rank == 1)
        updater = level > 1 and Updater(Trainer(folders), engines, level=level, staged=staged)
        for version in (1, 2) if updater else (1,):
            with pytest.raises(reshard.Error, match=f"{doomed.url} did not .*1 of the 2 engines now have version"):
                updater.update(version) if updater else update(1, folders[1], engines, 1)
            assert generate(running)["weight_version"] == str(version)
            assert_serves(running, folders[version])
        if (level, staged) == (3, False):
            (tmp_path / "dead").touch()
            launching.wait_until((tmp_path / "back").exists, "the restart")
            assert updater.update(1).replicas == (0, 1)
            assert_serves(doomed, folders[1])
            (tmp_path / "done").touch()

    def restart(rank):
        launching.wait_until((tmp_path / "dead").exists, "the death")
        with launching.server(folders[0], port=port, custom_weight_loader=[LOADER]):
            (tmp_path / "back").touch()
            launching.wait_until((tmp_path / "done").exists, "the update")

    with launching.server(folders[0], port=port, custom_weight_loader=[LOADER], before=die_when_called) as doomed:
        run(Job(train, 2), *[Job(restart, distributed=False)] * ((level, staged) == (3, False)))


def test_a_replica_that_freezes_is_given_up(folders):
    def freeze_when_called():
        when_tensors_come(lambda *_: os.killpg(0, signal.SIGSTOP))  # The server's own group.

    def train(rank):
        with pytest.raises(reshard.PeerError):  # If the machine is slow, an earlier deadline passes.
            Updater(Trainer(folders), server(frozen), options=reshard.Options(timeout=0.5)).update(1)

    with launching.server(folders[0], custom_weight_loader=[LOADER], before=freeze_when_called) as frozen:
        run(Job(train))


class Dying(Trainer):
    def acquire(self, version):
        if (version, dist.get_rank()) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().acquire(version)


def test_a_trainer_rank_dies_while_an_engine_is_down(running, spare, folders):
    def train(rank):
        def status(client, last_version, original=SglangClient.status):
            if running.url not in str(client):
                raise reshard.PeerError("it is down")
            return original(client, last_version)

        def acquire(version, original=source.acquire):
            updater._coordinator.timeout = 1  # Only from here, where a rank that is merely slow gives the same error.
            return original(version)

        with Updater(source, [server(running), server(spare)]) as updater:
            updater.update(1)
            SglangClient.status, source.acquire = status, acquire
            with pytest.raises(reshard.PeerError, match="trainer rank 1") as caught:
                updater.update(2)
            assert "now have version" not in str(caught.value)

    source = Dying(folders)
    run(Job(train, 2))
    assert generate(running)["weight_version"] == "1"


@pytest.mark.parametrize("staged", [False, True])
def test_a_trainer_rank_dies_and_a_trainer_in_another_layout_goes_on(running, folders, staged):
    def train(rank):
        with Updater(Dying(folders), server(running), staged=staged) as updater:
            updater.update(1)
            if rank == 0:  # Only here and now, where a rank that is merely slow gives the same error.
                updater._coordinator.timeout = 1
            with pytest.raises(reshard.PeerError, match="trainer rank 1"):
                updater.update(2)

    run(Job(train, 2))
    assert generate(running)["weight_version"] == "1"
    assert_serves(running, folders[1])
    run(Job(lambda rank: update(3, folders[2], server(running), 2, staged=staged), 3))
    assert_serves(running, folders[2])


def test_an_engine_whose_driver_is_killed_says_that_it_is_incomplete(running, folders):
    def die(rank):
        update(2, folders[1], server(running), 1)
        with mock.patch.object(SglangClient, "flush", lambda _: os.kill(os.getpid(), signal.SIGKILL)):
            update(2, folders[2], server(running), 2)

    def go_on(rank):
        with pytest.raises(reshard.InputError, match="must stay paused"):
            Updater(Trainer(folders), server(running)).wake_up()
        with pytest.raises(reshard.InputError, match="has no version"):
            update(2, folders[2], server(running), 2, options=reshard.Options(only=[NORM]))
        update(2, folders[2], server(running), 2)

    run(Job(die))
    assert running.version() == "incomplete"
    run(Job(go_on))
    assert generate(running)["weight_version"] == "2"


def test_the_token_reaches_the_ranks_and_no_log(folders, capfd):
    options = reshard.Options(token="a-secret-word", timeout=30)

    def train(rank):
        with Updater(Trainer(folders), server(talkative), options=options) as updater:
            updater.update(1)
            tokenless = partial(reshard.Receiver, torch.nn.Linear(1, 1), updater._transfer.sender.address, replica=1)
            with ThreadPoolExecutor() as pool, pytest.raises(reshard.Error, match="token"):
                pool.submit(lambda: tokenless().connect()).result()
            dist.barrier()
        with pytest.raises(reshard.InputError, match=NORM) as caught:
            update(3, read(folders[2]) | {NORM: torch.ones(21)}, server(talkative), 2, options=options)
        print(caught.getrepr(funcargs=False, style="native"), flush=True)

    with launching.server(folders[0], custom_weight_loader=[LOADER], log_level="debug", log_requests=True) as talkative:
        run(Job(train, 2))
    logged = "".join(capfd.readouterr())
    assert "update_weights_from_tensor" in logged and NORM in logged
    assert options.token not in logged
