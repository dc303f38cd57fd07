"""Digests, audits, and engines that have no weights."""

import json
import subprocess
import threading

import pytest
import torch
from safetensors.torch import save_file

import reshard
from jobs import PROGRAM, Job, run
from toys import Columns, Rows, alone, failure_of, module


class Shown(Columns):
    def weights(self):
        return [self.tensor]


def pair(**values):
    return module(**{name: torch.full((3, 40), value) for name, value in values.items()})


def test_an_update_has_the_digest_of_its_checkpoint(address, tmp_path):
    def both():
        trainer = module(a=torch.randn(33, 70), b=torch.randn(5))
        engine = module(a=torch.zeros(33, 70, dtype=torch.bfloat16), b=torch.zeros(5, dtype=torch.float16))
        sender, receiver = reshard.Sender(trainer, address), reshard.Receiver(engine, address)
        digest = sender.send(1).digest
        assert receiver.receive().digest == digest
        save_file(engine.state_dict(), tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text("{}")
        text = subprocess.run([PROGRAM, "inspect", tmp_path, "--digest", "--json"], capture_output=True, check=True)
        assert json.loads(text.stdout)["digest"] == digest

    alone(both)


@pytest.mark.parametrize("staged", [False, True])
def test_an_audit_finds_a_stray_write(address, staged):
    def trainer(rank):
        with reshard.Sender(Rows(rank, 2), address) as sender:
            for version in 1, 2, 3:
                sender.send(version)

    def engine(rank):
        sink = Shown(rank, 2)
        receiver = reshard.Receiver(sink, address, rank=rank, world_size=2, staged=staged)
        assert "nothing to audit" in failure_of(receiver.audit)
        for version, row, fault in (1, 0, f"w has changed in w.T on target rank {rank}"), (2, -1, "the padding of w.T"):
            receiver.receive()
            if staged:
                receiver.swap()
            assert receiver.audit() == reshard.Audit(version=version, bytes=sink.tensor.nbytes, skipped=())
            sink.tensor[row, 5] += 1
            assert f"SystemError: {fault}" in failure_of(receiver.audit)
            assert receiver.version is None
        receiver.receive()

    run(Job(trainer, 2), Job(engine, 2, distributed=False))


def test_an_audit_can_run_while_another_thread_waits_for_the_next_update(address, tmp_path):
    audited = tmp_path / "audited"

    def trainer(rank):
        with reshard.Sender(Rows(), address) as sender:
            sender.send(1)
            while not audited.exists():
                threading.Event().wait(0.01)
            sender.send(2)

    def engine(rank):
        receiver = reshard.Receiver(Shown(), address, staged=True)
        receiver.receive()
        receiver.swap()
        waiting = threading.Thread(target=receiver.receive)
        waiting.start()
        assert receiver.audit().version == 1
        audited.touch()
        waiting.join()
        assert "version 1 cannot be audited" in failure_of(receiver.audit)

    run(Job(trainer, distributed=False), Job(engine, distributed=False))


def test_replicas_in_the_trainer_are_compared_on_request(address):
    options = reshard.Options(compare_replicas=True)

    def trainer(rank):
        model = pair(a=1.0, b=2.0 + rank)
        with reshard.Sender(model, address, options=options) as sender:
            assert "InputError: the replicas of b differ" in failure_of(lambda: sender.send(1))
            model.b.fill_(2.0)
            sender.send(1)

    def engine(rank):
        model = pair(a=0.0, b=0.0)
        receiver = reshard.Receiver(model, address)
        assert "InputError: the replicas of b differ" in failure_of(receiver.receive)
        assert not model.a.any()
        assert receiver.receive().version == 1

    run(Job(trainer, 2), Job(engine, distributed=False))


class Forgetful(reshard.Sink):
    def __init__(self):
        self.tensors = [torch.zeros(3, 40), torch.zeros(3, 40)]
        self.is_asleep = self.fails = False

    def describe(self, offer):
        return [reshard.Buffer.holding(name, (3, 40), torch.float32) for name in "ab"]

    def has_weights(self):
        return not self.is_asleep

    def begin(self, version):
        return self.tensors

    def commit(self, version):
        if self.fails:
            raise RuntimeError("no commit")
        self.is_asleep = False


@pytest.mark.parametrize("staged", [False, True])
def test_a_partial_update_needs_the_other_weights_to_be_whole(address, staged):
    def both():
        sink = Forgetful()
        receiver = reshard.Receiver(sink, address, staged=staged)

        def update(only=None):
            with reshard.Sender(pair(a=1.0, b=2.0), address, options=reshard.Options(only=only)) as sender:
                sender.send(1)
                receiver.receive()
            if staged:
                receiver.swap()

        def fail(only=None):
            sink.fails = True
            with pytest.raises(RuntimeError, match="no commit") if staged else pytest.raises(reshard.SystemError):
                update(only)
            sink.fails = False

        update(["a"])
        sink.is_asleep = True
        assert "it has no weights" in failure_of(lambda: update(["a"]))
        update()
        fail()
        assert "it has no weights" in failure_of(lambda: update(["a"]))
        update()
        fail(["a"])
        assert "it has no weights" in failure_of(lambda: update(["b"]))
        update(["a"])
        update(["b"])

    alone(both)
