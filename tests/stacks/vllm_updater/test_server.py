"""`vllm serve`, with a mixture of experts on two workers."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch

import reshard
from engines import SETTINGS, assert_goes_on_with_new_weights
from jobs import Job, free_address, run
from reshard.vllm import Updater
from training import FRESH, PROMPT, Sample, Trainer, on_rank_0


class Server:
    def __init__(self, log):
        self.url, self.log = f"http://{free_address()}", log

    def open(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": "Bearer only-for-inference"}
        request = urllib.request.Request(f"{self.url}/{route}", data, headers)
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)

    def ask(self, route, body=None):
        """On every rank."""
        return on_rank_0(lambda: json.loads(self.open(route, body).read() or "null"))

    def stream(self, tokens):
        body = dict(prompt=PROMPT, max_tokens=tokens, logprobs=0, ignore_eos=True, seed=0, return_token_ids=True)
        with self.open("v1/completions", body | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])["choices"][0]

    def generate(self):
        return on_rank_0(lambda: sample_of(list(self.stream(8))))


def sample_of(chunks):
    chunks = [chunk for chunk in chunks if chunk["token_ids"]]
    tokens = [token for chunk in chunks for token in chunk["token_ids"]]
    return Sample(PROMPT, tokens, [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]])


@pytest.fixture(scope="module")
def server(mixture, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server") / "log")
    flags = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in SETTINGS.items()]
    flags += ["--tensor-parallel-size=2", "--host=127.0.0.1", f"--port={server.url.rpartition(':')[2]}"]
    command = [Path(sys.executable).with_name("vllm"), "serve", mixture, "--api-key=only-for-inference", *flags]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "PYTHONUNBUFFERED": "1"}
    with server.log.open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 900
            while True:
                with contextlib.suppress(OSError):
                    server.open("health")
                    break
                assert process.poll() is None and time.monotonic() < deadline, server.log.read_text()
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()


def on_two_ranks(function):
    run(Job(function, 2), seconds=600)


def test_updates_their_logs_and_a_sleep(server, mixture, tmp_path, caplog):
    caplog.set_level(logging.INFO, "reshard")

    def train(rank):
        trainer = Trainer(mixture)
        with Updater(trainer.model, server.url) as updater:
            for sleeps in False, True:
                trainer.step()
                trainer.assert_stale(server.generate())
                if sleeps:
                    server.ask("sleep?level=2", {})
                before = len(server.log.read_text())
                report = updater.update(trainer.version)
                assert "WARNING" not in server.log.read_text()[before:]
                trainer.assert_fresh(server.generate())
                call = {"method": "differences_from", "args": [trainer.save(tmp_path / str(trainer.version))]}
                assert server.ask("collective_rpc", call)["results"] == [[], []]

        assert report.metrics()["reshard/level"] == 3
        lines = [record.getMessage() for record in caplog.records if record.name == "reshard"]
        assert [line.split(" in ")[0] for line in lines] == [
            "Connected 2 trainer ranks to replica 0 (2 ranks) at level 3, by shared memory",
            "Updated to version 1 at level 3",
            "Updated to version 2 at level 3",
        ] * (rank == 0)

    on_two_ranks(train)


@pytest.mark.parametrize(
    ("requests", "settings"),
    [("abort", {}), ("wait", {}), ("keep", {}), ("keep", {"staged": True}), ("keep", {"level": 2})],
    ids=str,
)
def test_a_request_in_flight(requests, settings, server, mixture):
    def train(rank):
        old, new = Trainer(mixture), Trainer(mixture)
        with Updater(new.model, server.url, requests=requests, **settings) as updater:
            updater.update(0)
            new.step()
            chunks = server.stream(100)
            first = on_rank_0(lambda: next(chunks))
            updater.update(1)
        chunks = [first, *on_rank_0(lambda: list(chunks))]
        sample = sample_of(chunks)
        assert chunks[-1]["finish_reason"] == ("abort" if requests == "abort" else "length")
        if requests == "keep":
            assert_goes_on_with_new_weights(new, sample)
            assert (old.gaps(sample).minimum(new.gaps(sample)) < FRESH).all()
        else:
            old.assert_fresh(sample)
        new.assert_fresh(server.generate())

    on_two_ranks(train)


def test_refusals_and_a_server_that_is_not_there(server, mixture):
    nowhere = free_address()

    def train(rank):
        trainer = Trainer(mixture)
        with Updater(trainer.model, [nowhere, server.url] if rank == 0 else None, staged=True) as updater:
            for _ in range(2):
                with pytest.raises(reshard.PeerError, match=f"{nowhere} did not answer.*1 of the 2 engines now have"):
                    updater.update(trainer.step())
                trainer.assert_fresh(server.generate())

        with pytest.raises(reshard.InputError, match="start it with VLLM_SERVER_DEV_MODE=1"):
            Updater(trainer.model, f"{server.url}/elsewhere").update(3)
        with pytest.raises(reshard.InputError, match=r"lm_head"):
            Updater(torch.nn.ModuleDict({"lm_head": torch.nn.Linear(3, 3)}), server.url).update(3)
        trainer.assert_fresh(server.generate())

    on_two_ranks(train)
