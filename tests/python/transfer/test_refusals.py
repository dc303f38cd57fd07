"""What the core refuses, as a Python program meets it."""

import resource
import subprocess
from pathlib import Path

import pytest
import torch

import reshard
from jobs import PROGRAM
from toys import alone, failure_of, module


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, -7e4), (torch.bfloat16, 3.4e38)])
def test_a_weight_that_would_become_infinite_is_named_and_not_committed(address, dtype, value, staged):
    def both():
        trainer, engine = module(w=torch.ones(9, 70)), module(w=torch.zeros(9, 70, dtype=dtype))
        sender, receiver = reshard.Sender(trainer, address), reshard.Receiver(engine, address, staged=staged)
        trainer.w[4, 69] = value
        assert "w[4, 69] is too large" in failure_of(lambda: sender.send(1))
        assert receiver.version is None
        trainer.w[4, 69] = torch.inf
        sender.send(2)

    alone(both)


def test_running_out_of_memory_is_explained(address):
    def both():
        options = reshard.Options(threads=256, timeout=10)
        sender = reshard.Sender(module(w=torch.ones(4)), address, options=options)
        with reshard.Receiver(module(w=torch.zeros(4)), address):
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), resource.RLIM_INFINITY))
            failure = failure_of(lambda: sender.send(1))
        assert "out of memory" in failure
        assert "ulimit -v" in failure

    alone(both)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_view_of_a_storage_is_checked_by_all_of_it_unless_checksums_were_off(tmp_path, has_checksums):
    path, storage = tmp_path / "pytorch_model.bin", torch.arange(300_000, dtype=torch.float32)
    (tmp_path / "config.json").write_text("{}")
    torch.serialization.set_crc32_options(has_checksums)
    try:
        torch.save({"a": storage[1000:2000], "b": storage[:6000].view(60, 100).T}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    command = [PROGRAM, "inspect", tmp_path, "--digest"]
    subprocess.run(command, capture_output=True, check=True)
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "CRC-32" in done.stderr) == ((2, True) if has_checksums else (0, False))
