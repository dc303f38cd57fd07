"""SmolLM2 in `python -m sglang.launch_server`."""

import contextlib
import json
import subprocess
import sys
import time

import psutil
import pytest
import requests

import jobs
import tiny
from reshard.sglang import Server, Updater
from sglang_updater import probe
from sglang_updater.engines import ARGUMENTS, LONG, made, request
from training import PROMPT, Sample, Trainer, on_rank_0

URL, KEYS = "http://127.0.0.1:30000", dict(api_key="key-for-users", admin_api_key="key-for-admins")
HEADERS = {"Authorization": f"Bearer {KEYS['api_key']}"}


@pytest.fixture
def log(tmp_path):
    """That of a running server."""
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", tiny.SMOLLM2]
    for name, value in (ARGUMENTS | KEYS).items():
        command += [
            f"--{name.replace('_', '-')}",
            *([] if value is True else value if isinstance(value, list) else [str(value)]),
        ]
    path = tmp_path / "log"
    with path.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 600
        while not is_up():
            assert process.poll() is None and time.monotonic() < deadline, path.read_text()
            time.sleep(0.5)
        yield path
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in process, *process.children(recursive=True):
                one.kill()


def is_up():
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{URL}/model_info", headers=HEADERS).ok


def sample():
    return Sample(PROMPT, *made(requests.post(f"{URL}/generate", json=request(PROMPT), headers=HEADERS).json()))


def test_smollm2_follows_its_trainer_with_a_request_in_flight(log, tmp_path):
    def train(rank):
        trainer, server = Trainer(tiny.SMOLLM2, learning_rate=1e-4), Server(URL, **KEYS)
        with Updater(trainer.model, server) as updater:
            trainer.step()
            trainer.assert_stale(on_rank_0(sample))
            logged = log.read_text()
            report = updater.update(1)
            assert (report.level, dict(report.fallbacks)) == (3, {})
            trainer.assert_fresh(on_rank_0(sample))
            assert log.read_text() == logged

            before = Trainer(trainer.save(tmp_path / "1"))
            trainer.step()
            folder = trainer.save(tmp_path / "2")
            assert len(on_rank_0(lambda: probe.differences(server, 1, folder))) > 100
            logged = log.read_text()
            if rank == 0:
                body = request(PROMPT, LONG) | dict(stream=True)
                lines = requests.post(f"{URL}/generate", json=body, headers=HEADERS, stream=True).iter_lines()
                first = next(lines)
            updater.update(2)
            last = on_rank_0(
                lambda: json.loads([line for line in (first, *lines) if b"{" in line][-1][len("data: ") :])
            )
            assert last["meta_info"]["finish_reason"]["type"] == "abort"
            before.assert_fresh(Sample(PROMPT, *made(last)))
            trainer.assert_fresh(on_rank_0(sample))
            assert updater.audit().version == 2
            assert log.read_text() == logged
            assert on_rank_0(lambda: probe.differences(server, 1, folder)) == []

    jobs.run(jobs.Job(train, 2), seconds=900)
