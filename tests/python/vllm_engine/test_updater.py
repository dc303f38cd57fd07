"""The Updater's failures and repairs, with real engines. tests/stacks/vllm_updater has the rest."""

import vllm_ranks  # noqa: F401

# isort: split
import asyncio
import contextlib
import json
import multiprocessing
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from vllm import LLM
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server import entry
from vllm.utils.argparse_utils import FlexibleArgumentParser

import reshard
from checkpoints import MODELS, Files, variant, versions
from jobs import Job, assert_same_bits, free_address, run
from reshard._engines import TracedSink
from reshard._transfer.staged_shards import StagedShards
from reshard._transfer.staging import StagedSink
from reshard.vllm import Updater, WorkerExtension
from vllm_ranks import SMALL, fresh_load, tensors_of

HERE = {"options": reshard.Options(timeout=60)}


class Probe(WorkerExtension):
    def holds(self, folder):
        try:
            assert_same_bits(tensors_of(self.model_runner.get_model()), tensors_of(fresh_load(self, folder)))
        except AssertionError:
            return [False]
        return [True]

    def spoil(self, rank):
        if self.rank == int(rank):
            self.model_runner.get_model().model.norm.weight.data[3] += 1


@contextlib.contextmanager
def started(folder, **arguments):
    llm = LLM(str(folder), use_tqdm_on_load=False, **SMALL | {"worker_extension_cls": f"{__name__}.Probe"} | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def state_of(llm, folder):
    """Its version, whether it serves, and whether every rank has the weights in `folder`."""
    holds = all(answer for (answer,) in llm.collective_rpc("holds", args=(str(folder),)))
    return llm.get_weight_version(), not llm.llm_engine.is_sleeping(), holds


def test_two_engines_of_which_one_is_in_the_trainers_process(tmp_path):
    folders = versions(MODELS / "qwen3", tmp_path)
    names = {"exclude": ["v_head.*"], "rename": {"policy.": ""}}

    class WithValueHead(Files):
        def _read(self, version):
            return [("v_head.bias", torch.ones(1)), *((f"policy.{name}", one) for name, one in super()._read(version))]

    def train(rank):
        model = WithValueHead(folders)
        with started(folders[0]) as apart:
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            with started(folders[0]) as inside, Updater(model, [apart, inside], level=2, **names, **HERE) as updater:
                for version in (1, 2):
                    assert updater.update(version).level == 2
                    assert [state_of(llm, folders[version]) for llm in (apart, inside)] == [
                        (str(version), True, True)
                    ] * 2

    run(Job(train, distributed=False))


def test_an_incomplete_engine_never_serves_whoever_comes_next(tmp_path):
    folders = versions(MODELS / "qwen3", tmp_path)
    lacking = variant(folders[1], tmp_path / "lacking", without=["model.norm.weight"])

    def assert_stays_paused(llm):
        core = llm.llm_engine.engine_core.engine_core
        with mock.patch.object(core, "resume_scheduler", wraps=core.resume_scheduler) as resume:
            with pytest.raises(reshard.InputError, match="is left paused"):
                Updater(Files([lacking]), llm, **HERE).update(0)
            with pytest.raises(reshard.InputError, match="must stay paused"):
                Updater(Files(folders), llm, **HERE).wake_up()
            resume.assert_not_called()
        assert llm.get_weight_version() == "incomplete"
        with Updater(Files(folders), llm, **HERE) as updater:
            updater.update(2)
        assert state_of(llm, folders[2]) == ("2", True, True)

    def train(rank):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        with started(folders[0]) as llm:
            spy = mock.Mock()
            with contextlib.ExitStack() as stack:
                for name in ("sleep", "collective_rpc", "reset_prefix_cache", "update_weight_version", "wake_up"):
                    spy.attach_mock(stack.enter_context(mock.patch.object(llm, name, wraps=getattr(llm, name))), name)
                Updater(Files(folders), llm, **HERE).update(2)
            steps = [
                json.loads(*given["args"])["step"] if "args" in given else name for name, _, given in spy.mock_calls
            ]
            label = "update_weight_version"  # It comes before the write too, in case the trainer is killed.
            assert steps == ["status", "sleep", label, "receive", "reset_prefix_cache", label, "wake_up"]

            (runner,) = llm.collective_rpc(lambda worker: type(worker.model_runner))
            failing = mock.patch.object(runner, "on_target_weights_replaced", side_effect=RuntimeError("the last step"))
            with failing, pytest.raises(reshard.SystemError, match=r"the last step.* is left paused"):
                Updater(Files(folders), llm, **HERE).update(1)
            assert_stays_paused(llm)

            # As a trainer that is killed leaves it: paused and part-written, with the old version.
            llm.sleep(level=0)
            failing = mock.patch(
                "reshard.vllm._traced_adapter.TracedVllmAdapter.finish", side_effect=RuntimeError("part-way")
            )
            with reshard.Sender(Files(folders), "127.0.0.1:0", **HERE) as sender, failing, ThreadPoolExecutor() as pool:
                call = pool.submit(llm.collective_rpc, "reshard_receive", kwargs={"address": sender.address})
                with pytest.raises(reshard.Error, match="part-way"):
                    sender.send(1)
                assert call.exception()
            assert llm.get_weight_version() == "2"
            assert_stays_paused(llm)

    run(Job(train, distributed=False))


def test_an_engine_with_no_weights_needs_them_all_and_one_that_is_paused_stays_so(tmp_path):
    folders = versions(MODELS / "qwen3", tmp_path)
    lacking = variant(folders[1], tmp_path / "lacking", without=["model.norm.weight"])
    subset = {"options": reshard.Options(timeout=60, only=["model.norm.weight"])}

    def train(rank):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        with started(folders[0], load_format="dummy") as llm:
            for version in (1, 2):
                with pytest.raises(reshard.InputError, match="has no weights"):
                    Updater(Files(folders), llm, **subset).update(version)
                Updater(Files(folders), llm, **HERE).update(version)
                Updater(Files(folders), llm, **subset).update(version)
                assert state_of(llm, folders[version]) == (str(version), True, True)
                if version == 1:
                    llm.sleep(level=2)
                    llm.wake_up()  # Behind the Updater's back.

            llm.sleep(level=0)
            core = llm.llm_engine.engine_core.engine_core
            with mock.patch.object(core, "resume_scheduler") as resume:
                with pytest.raises(reshard.InputError, match="has whole weights, and is left paused"):
                    Updater(Files([lacking]), llm, **HERE).update(0)
                Updater(Files(folders), llm, **HERE).update(1, resume=False)
                resume.assert_not_called()

            # A failure leaves it paused, and it may then be put to sleep.
            with mock.patch.object(llm, "reset_prefix_cache", return_value=False), pytest.raises(reshard.SystemError):
                Updater(Files(folders), llm, **HERE).update(2)
            llm.sleep(level=2)
            Updater(Files(folders), llm, staged=True, **HERE).update(2)
            assert state_of(llm, folders[2]) == ("2", True, True)

    run(Job(train, distributed=False))


def test_only_repairs_an_engine_if_it_names_all_that_the_engine_holds(tmp_path):
    folders = versions(MODELS / "qwen3", tmp_path)
    trained = [variant(folder, tmp_path / f"trained{folder.name}") for folder in folders]
    for folder, extended in zip(folders, trained, strict=True):
        held = load_file(folder / "model.safetensors")
        save_file(held | {"v_head.weight": held["model.norm.weight"].clone()}, extended / "model.safetensors")
    # vLLM post-processes this layer, so a partial update does not touch it at all.
    most = [name for name in held if name != "model.layers.0.mlp.down_proj.weight"]

    def update(llm, version, only, **settings):
        with Updater(Files(trained), llm, options=reshard.Options(timeout=60, only=list(only)), **settings) as updater:
            updater.update(version)

    def fail(llm):
        """The workers know nothing of this failure."""
        with mock.patch.object(llm, "reset_prefix_cache", return_value=False), pytest.raises(reshard.SystemError):
            update(llm, 0, most)

    def sleep(llm):
        llm.sleep(level=2)

    def train(rank):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        with started(folders[0], load_format="dummy") as llm:
            update(llm, 1, held, check=True)
            assert state_of(llm, folders[1]) == ("1", True, True)
            for lose, settings in (sleep, {}), (sleep, {"level": 2}), (fail, {}), (fail, {"staged": True}):
                lose(llm)
                with pytest.raises(reshard.InputError, match=r"(has no|lost its) weights.* is left paused"):
                    update(llm, 2, most, **settings)
                assert llm.get_weight_version() == "incomplete" and llm.llm_engine.is_sleeping()
                update(llm, 2, held, **settings)
                assert state_of(llm, folders[2]) == ("2", True, True)

    run(Job(train, distributed=False))


def test_staged_updates_their_failures_audits_and_deltas(tmp_path, monkeypatch, capfd):
    folders = versions(MODELS / "deepseek_v3", tmp_path)
    options = reshard.Options(timeout=60, token="a-secret-word")
    for kind in (StagedSink, TracedSink):

        def commit(sink, version, kind=kind, original=kind.commit):
            assert dist.get_rank() == 0 or not (tmp_path / kind.__name__).exists(), "a fault"
            original(sink, version)

        monkeypatch.setattr(kind, "commit", commit)

    def apply(shards, live, original=StagedShards._write_changes):
        with (tmp_path / "patched").open("a") as file:
            print(is_patched := original(shards, live), file=file)
        return is_patched

    monkeypatch.setattr(StagedShards, "_write_changes", apply)
    nudged = variant(folders[1], tmp_path / "nudged")
    tensors = {name: tensor.clone() for name, tensor in load_file(folders[1] / "model.safetensors").items()}
    for tensor in tensors.values():
        tensor.view(-1)[0] += 1
    save_file(tensors, nudged / "model.safetensors")

    def send_deltas(llm):
        steps, sizes = [folders[1], nudged, folders[2]], []
        with Updater(Files(steps), llm, staged=True, options=replace(options, delta=True)) as updater:
            for version, folder in enumerate(steps):
                (tmp_path / "patched").write_text("")
                sizes.append(updater.update(version).bytes_sent)
                assert (tmp_path / "patched").read_text().split() == ["True"] * 2 or folder != nudged
                assert state_of(llm, folder) == (str(version), True, True)
        assert sizes[1] < sizes[0] / 4

    def fail(updater, kind):
        (tmp_path / kind).touch()
        with pytest.raises(reshard.SystemError, match="a fault") as caught:
            updater.update(0)
        (tmp_path / kind).unlink()
        print(caught.getrepr(style="native"), flush=True)
        return str(caught.value)

    def train(rank):
        def pause(**arguments):
            seen.append(state_of(llm, folders[1]))
            LLM.sleep(llm, **arguments)

        with (
            started(folders[0], tensor_parallel_size=2) as llm,
            Updater(Files(folders), llm, staged=True, options=options) as updater,
        ):
            updater.update(1)
            seen = []
            with mock.patch.object(llm, "sleep", pause):
                assert updater.update(2).connect == 0
                assert seen == [("1", True, True)]  # Everything had arrived by then.
                assert "paused" not in fail(updater, "StagedSink")
                assert len(seen) == 1
            assert state_of(llm, folders[2]) == ("2", True, True)
            assert "incomplete" in fail(updater, "TracedSink")
            assert state_of(llm, folders[2]) == ("incomplete", False, False)
            updater.update(1)
            assert state_of(llm, folders[1]) == ("1", True, True)

            audit = updater.audit()
            assert audit.version == 1 and audit.bytes > 0
            assert audit.skipped and all(".mlp." in name and "layers.0." not in name for name in audit.skipped)
            llm.collective_rpc("spoil", args=("1",))
            with pytest.raises(reshard.SystemError, match=r"the vllm\.LLM: .*model\.norm\.weight"):
                updater.audit()
            assert state_of(llm, folders[1]) == ("incomplete", False, False)
            send_deltas(llm)

    run(Job(train, distributed=False))
    logged = "".join(capfd.readouterr())
    assert "a fault" in logged and options.token not in logged


def ask(url, route, body=None):
    request = urllib.request.Request(f"{url}/{route}", None if body is None else json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


@contextlib.contextmanager
def served(folder, *flags):
    def serve():
        os.environ["VLLM_SERVER_DEV_MODE"] = "1"
        small = [f"--{key}" if value is True else f"--{key}={value}" for key, value in SMALL.items()]
        words = ["--model", str(folder), "--host", host, "--port", port, *small, *flags]
        asyncio.run(entry.run_server(make_arg_parser(FlexibleArgumentParser()).parse_args(words)))

    host, _, port = free_address().partition(":")
    url, server = f"http://{host}:{port}", multiprocessing.get_context("fork").Process(target=serve)
    server.start()
    try:
        deadline = time.monotonic() + 200
        while True:
            with contextlib.suppress(OSError):
                ask(url, "is_paused")
                break
            assert server.is_alive() and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.1)
        yield url
    finally:
        server.terminate()
        server.join()


def test_an_llm_without_the_extension(tmp_path):
    def train(rank):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        with started(MODELS / "qwen3", worker_extension_cls="") as llm:
            with pytest.raises(reshard.SystemError, match=r"worker_extension_cls=\"reshard\.vllm\.WorkerExtension\""):
                Updater(Files([MODELS / "qwen3"]), llm, **HERE).update(0)
            assert not llm.llm_engine.is_sleeping()

    run(Job(train, distributed=False))


@pytest.mark.parametrize(
    ("engines", "arguments", "message"),
    [
        (None, {}, "was given an engine"),
        (object(), {}, "not a object"),
        (["127.0.0.1:1", "127.0.0.1:1"], {}, "listed twice"),
        ("http://user:secret@127.0.0.1:1", {}, "with no user, password or query"),
        ("127.0.0.1:1", {"level": 1}, "not 1"),
        ("127.0.0.1:1", {"requests": "drop"}, "abort, wait, keep"),
    ],
)
def test_bad_arguments(engines, arguments, message):
    with pytest.raises(reshard.InputError, match=message) as error:
        Updater(Files([]), engines, **arguments)
    assert "secret" not in str(error.value)


def test_a_data_parallel_server_of_a_dense_model(tmp_path, monkeypatch):
    """Its workers do not know of each other."""
    # On CPU, vLLM wants a NUMA node for each.
    monkeypatch.setattr("vllm.v1.worker.cpu_worker.get_worker_memory_nodes", lambda assigned: [0])
    folders = versions(MODELS / "qwen3", tmp_path)

    def train(rank):
        with pytest.raises(reshard.InputError, match="is data-parallel"):
            Updater(Files(folders), url, address="127.0.0.1:0", staged=True, **HERE).update(1)
        with Updater(Files(folders), url, address="127.0.0.1:0", **HERE) as updater:
            return updater.update(1)

    with served(folders[0], "--data-parallel-size=2", f"--worker-extension-cls={__name__}.Probe") as url:
        ((report,),) = run(Job(train, distributed=False))
        assert ask(url, "weight_info")["weight_version"] == "1"
        # Only the first engine's answer comes back, but an update commits on all or on none.
        assert ask(url, "collective_rpc", {"method": "holds", "args": [str(folders[1])]})["results"] == [[True]]
    assert report.version == 1
