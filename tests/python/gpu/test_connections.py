"""Senders and receivers with CUDA tensors."""

import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reshard
import simulated_cuda
from holders import A_WHILE, assert_holds, copy_late, module, options, refused, step, weights
from jobs import Job, assert_same_bits, run
from reshard._transfer import link
from reshard._transfer.connection import Connection

VERSIONS = (1, 2, 3)


def train(address, *, blocking=True, replicas=1, **given):
    def job(rank):
        model, reports = module(), []
        sender = reshard.Sender(model, address, replicas=replicas, options=options(**given))
        with sender, torch.cuda.stream(torch.cuda.Stream()):
            for version in VERSIONS:
                step(model, version)
                reports.append(sender.send(version) if blocking else sender.send(version, blocking=False).result())
        return reports

    return job


def serve(address, device="cuda", ranks=1, replica=0, then=lambda: None):
    def job(rank):
        model, reports = module(device, torch.bfloat16), []
        place = {"rank": rank, "world_size": ranks, "replica": replica}
        with reshard.Receiver(model, address, **place, options=options()) as receiver:
            for version in VERSIONS:
                reports.append(receiver.receive())
                assert_holds(model, version)
                assert receiver.audit().version == version
            return reports, then()

    return job


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("transport", ["automatic", "network"])
def test_an_update_follows_the_current_stream(gpus, address, transport, blocking):
    trainer = gpus.job(train(address, blocking=blocking, transport=transport), first=1)
    [sent], [(received, _)] = run(trainer, gpus.job(serve(address), first=1))
    assert all(report.device_bytes > 0 for report in (*sent, *received))
    assert [report.digest for report in sent] == [report.digest for report in received]


def test_an_engine_on_the_host_gets_the_same_digest(gpus, address):
    _, [(on_gpu, _)], [(on_host, _)] = run(
        gpus.job(train(address, replicas=2)),
        gpus.job(serve(address)),
        Job(serve(address, "cpu", replica=1), distributed=False),
    )
    assert [report.digest for report in on_gpu] == [report.digest for report in on_host]
    assert [report.device_bytes for report in on_host] == [0, 0, 0]


@pytest.mark.parametrize("trainer, engine", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_both_sides_in_one_process(gpus, trainer, engine):
    def test():
        source, target = module(trainer), module(engine, torch.float16)
        with reshard.Sender(source, "127.0.0.1:0") as sender, reshard.Receiver(target, sender.address):
            for version in VERSIONS:
                step(source, version)
                assert sender.send(version).device_bytes > 0
                assert_holds(target, version)

    gpus.alone(test)


def test_a_trainer_that_offloads_between_updates(gpus):
    def test():
        source, target = module("cpu"), module("cpu")
        sender = reshard.Sender(source, "127.0.0.1:0", options=options(device="cuda"))
        with sender, reshard.Receiver(target, sender.address):
            for version, device in enumerate(["cpu", "cuda", "cpu", "cuda"], 1):
                step(source.to(device), version)
                sender.send(version)
                assert_holds(target, version)

    gpus.alone(test)


def test_a_cuda_tensor_is_refused_by_a_connection_without_a_gpu(gpus):
    def test():
        source, target = module("cpu", version=1), module("cpu")
        with reshard.Sender(source, "127.0.0.1:0") as sender, reshard.Receiver(target, sender.address):
            sender.connect()
            source.to("cuda")
            refused(lambda: sender.send(1), r'matrix is on cuda:0, .* without a GPU.*Options\(device="cuda:0"\)')
            assert_holds(target, 0)

    gpus.alone(test)


def test_a_process_has_one_gpu(simulated):
    def test():
        source, target = module("cuda:1"), module("cuda:2")
        with reshard.Sender(source, "127.0.0.1:0") as sender, reshard.Receiver(target, sender.address):
            refused(lambda: sender.send(1), "must share a GPU, but have cuda:1 and 2")
            target.to("cuda:1")
            sender.send(1)
            source.vector.data = source.vector.data.to("cuda:3")
            refused(lambda: sender.send(2), "vector is on cuda:3, but it was connected on cuda:1")

    simulated.alone(test)


class Tensors(reshard.Source):
    def describe(self):
        return [reshard.Buffer.holding(name, tensor.shape, tensor.dtype) for name, tensor in weights(0).items()]

    def acquire(self, version):
        return [tensor.to("cuda") for tensor in weights(version).values()]


class LateSink(reshard.Sink):
    """Takes whole tensors, and only queues its work."""

    def __init__(self):
        self.taken, self.served = module(), module()
        self.devices = set()

    def describe(self, offer):
        tensors = offer.tensors.items()
        return [reshard.Buffer.holding(name, info.shape, info.dtype, delivery="tensors") for name, info in tensors]

    def take(self, group):
        self.devices.add(group.flat.device.type)
        copy_late((self.taken.get_parameter(name).data, tensor) for name, tensor in group)

    def commit(self, version):
        copy_late(zip(self.served.parameters(), self.taken.parameters(), strict=True))


@pytest.mark.parametrize("device", [None, "cuda"])
def test_groups_are_where_the_receiver_asks(gpus, device):
    def test():
        sink = LateSink()
        sender = reshard.Sender(Tensors(), "127.0.0.1:0", options=options(group_bytes=64))
        with sender, reshard.Receiver(sink, sender.address, options=options(device=device)):
            for version in VERSIONS:
                sender.send(version)
                assert_holds(sink.served, version)
        assert sink.devices == {device or "cpu"}

    gpus.alone(test)


@pytest.mark.parametrize("staged", [False, True])
def test_what_a_commit_queues_is_done_before_the_engine_serves(gpus, address, staged):
    def engine(rank):
        sink = LateSink()
        with reshard.Receiver(sink, address, staged=staged, options=options(device="cuda")) as receiver:
            for version in VERSIONS:
                with torch.cuda.stream(torch.cuda.Stream()):
                    receiver.receive()
                    if staged:
                        receiver.swap()
                    assert torch.cuda.current_stream().query()
                assert_holds(sink.served, version)

    def trainer(rank):
        with reshard.Sender(Tensors(), address, options=options()) as sender:
            for version in VERSIONS:
                sender.send(version)

    run(gpus.job(trainer), gpus.job(engine))


def test_a_loop_over_groups_may_only_queue_its_reads(gpus):
    def test():
        source, target = module(), module()
        sender = reshard.Sender(source, "127.0.0.1:0", options=options(group_bytes=64))
        with sender, reshard.TensorReceiver(sender.address, options=options(device="cuda")) as receiver:
            for version in VERSIONS:
                step(source, version)
                sending = sender.send(version, blocking=False)
                for group in receiver.receive():
                    assert group.flat.is_cuda
                    copy_late((target.get_parameter(name).data, tensor) for name, tensor in group)
                sending.result()
                assert_holds(target, version)

    gpus.alone(test)


def test_the_background_has_the_callers_gpu_and_a_stream_of_its_own(gpus):
    class Watcher(LateSink):
        def begin(self, version):
            self.seen = threading.current_thread(), torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
            return ()

    def test(rank):
        sink = Watcher()
        with reshard.Sender(module(), "127.0.0.1:0") as sender, reshard.Receiver(sink, sender.address):
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                sender.send(1, blocking=False).result()
                assert torch.cuda.current_stream().cuda_stream == stream.cuda_stream
            thread, gpu, handle = sink.seen
            assert thread is not threading.current_thread()
            assert gpu == torch.cuda.current_device() and handle not in (0, stream.cuda_stream)

    run(gpus.job(test, first=2))


def test_an_engines_own_thread_finishes_its_reads_first(gpus):
    def test():
        source, target, read = module(version=1), module(), module(version=7)
        stream = torch.cuda.Stream()

        def generate():
            with torch.cuda.stream(stream):
                for _ in range(5):
                    torch.cuda._sleep(A_WHILE)
                copy_late(zip(read.parameters(), target.parameters(), strict=True))
                receiver.receive()
                assert_holds(read, 0)

        sender = reshard.Sender(source, "127.0.0.1:0")
        with sender, reshard.Receiver(target, sender.address) as receiver, ThreadPoolExecutor() as pool:
            sender.connect()
            engine = pool.submit(generate)
            while not receiver._callbacks.result_slot.engine:
                time.sleep(0.001)
            sender.send(1)
            engine.result()
            assert_holds(target, 1)

    gpus.alone(test)


def test_a_staged_engine_keeps_off_its_gpu_until_the_swap(gpus, address):
    def engine(rank):
        model = module()
        with reshard.Receiver(model, address, staged=True, options=options()) as receiver:
            assert receiver.receive().device_bytes == 0
            assert_holds(model, 0)
            receiver.swap(1)
            assert_holds(model, 1)
            assert receiver.audit().skipped == ()
            model.cube.data[1, 2, 3] = 5
            with pytest.raises(reshard.SystemError, match="cube"):
                receiver.audit()

    def trainer(rank):
        with reshard.Sender(module(version=1), address, options=options()) as sender:
            sender.send(1)

    run(gpus.job(trainer), gpus.job(engine))


def test_an_audit_waits_for_the_current_stream(gpus):
    def test():
        target = module()
        with reshard.Sender(module(), "127.0.0.1:0") as sender, reshard.Receiver(target, sender.address) as receiver:
            sender.send(1)
            with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(reshard.SystemError, match="vector"):
                copy_late([(target.vector.data, weights(5)["vector"])])
                receiver.audit()

    gpus.alone(test)


@pytest.mark.parametrize("keep", [True, False])
def test_the_ring_is_capped_and_kept_or_freed(simulated, address, keep):
    cap = 2 << 20

    def trainer(rank):
        model, held = torch.nn.Linear(1024, 1024, bias=False).requires_grad_(False).to("cuda"), []
        with reshard.Sender(model, address, options=options()) as sender:
            for version in VERSIONS:
                report = sender.send(version)
                held.append(simulated_cuda.count("device bytes"))
        assert cap <= report.device_bytes < 2 * cap
        assert held == [report.device_bytes - (0 if keep else cap)] * 3
        return model.weight.cpu()

    def engine(rank):
        model = torch.nn.ParameterDict({"weight": torch.zeros(1024, 1024).to("cuda")})
        with reshard.Receiver(model, address, options=options(device_bytes=cap, keep_device_memory=keep)) as receiver:
            for _ in VERSIONS:
                receiver.receive()
        assert simulated_cuda.count("ipc opens") == (1 if keep else 4)
        return model.weight.detach().cpu()

    [sent], [received] = run(simulated.job(trainer), simulated.job(engine))
    assert_same_bits({"weight": received}, {"weight": sent})


@pytest.mark.parametrize("keep", [True, False])
def test_the_memory_of_groups_is_kept_or_freed(simulated, address, keep):
    sizes = {"first": 1 << 20, "second": 1 << 19}

    def trainer(rank):
        model = torch.nn.ParameterDict({name: torch.zeros(size).to("cuda") for name, size in sizes.items()})
        with reshard.Sender(model.requires_grad_(False), address, options=options(group_bytes=64)) as sender:
            for version in VERSIONS:
                for parameter in model.values():
                    parameter.fill_(version)
                sender.send(version)

    def engine(rank):
        def values(group):
            return [(name, tensor.cpu().unique().tolist()) for name, tensor in group]

        with reshard.TensorReceiver(address, options=options(device="cuda", keep_device_memory=keep)) as receiver:
            for version in VERSIONS:
                assert list(map(values, receiver.receive())) == [[(name, [version])] for name in sizes]
                assert (simulated_cuda.count("device bytes") >= 4 * sizes["first"]) == keep

    run(simulated.job(trainer), simulated.job(engine))


def test_ordinals_may_differ_between_processes(simulated, address):
    trainer = simulated.job(train(address, transport="nccl"), first=2)
    engine = simulated.job(serve(address, then=lambda: simulated_cuda.count("ipc opens")), visible="2")
    _, [(_, opens)] = run(trainer, engine)
    assert opens == 1  # Two processes on one GPU never use NCCL between them.


def test_a_detour_is_a_warning(simulated, address):
    def engine(rank):
        with pytest.warns(RuntimeWarning, match="CUDA IPC does not reach trainer rank 0.*NOT_PERMITTED"):
            serve(address)(rank)

    run(simulated.job(train(address)), simulated.job(engine, faults="no ipc import"))


def on_host(name, function):
    """The package alone is told so, which is enough for it to expect NCCL."""

    def job(rank):
        link.host_identity = lambda: name
        return function(rank)

    return job


def test_replicas_take_turns_at_nccl(simulated, address):
    def trainer(rank):
        warnings.simplefilter("error")
        spans, update = [], Connection.update

        def noted(connection, *arguments):
            spans.append(connection._replicas[0])
            time.sleep(0.05 * (connection._replicas[0] == 0))
            try:
                return update(connection, *arguments)
            finally:
                spans.append(connection._replicas[0])

        Connection.update = noted
        train(address, replicas=2, transport="nccl")(rank)
        assert spans == [0, 0, 1, 1] * 3
        assert simulated_cuda.count("nccl groups") > 0

    engines = [simulated.job(serve(address, replica=replica), first=2 + replica) for replica in (1, 0)]
    run(simulated.job(trainer, 2, distributed=True), *engines)


def test_a_replica_on_this_host_goes_before_one_that_needs_nccl(simulated, address):
    def trainer(rank):
        order, update = [], Connection.update

        def noted(connection, *arguments):
            time.sleep(0.1 * connection._replicas[0])
            report = update(connection, *arguments)
            order.append(connection._replicas[0])
            return report

        Connection.update = noted
        train(address, replicas=2)(rank)
        assert order == [1, 0] * 3

    far = simulated.job(on_host("another", serve(address)), first=1)
    run(simulated.job(trainer), far, simulated.job(serve(address, replica=1), first=2))


@pytest.mark.parametrize("fault_kind", ["absent", "frozen"])
def test_a_replica_outwaits_a_lost_one_for_its_turn_at_nccl(simulated, address, fault_kind, tmp_path):
    def trainer(rank):
        model = module(version=1)
        with reshard.Sender(model, address, replicas=2, options=reshard.Options(transport="nccl", timeout=8)) as sender:
            with pytest.raises(reshard.PeerError, match=r"^replica 0: [^;]*engine[^;]*$") as caught:
                sender.send(1)
            assert caught.value.report.replicas == (1,)
        for note in tmp_path.glob("frozen.*"):
            os.kill(int(note.suffix[1:]), signal.SIGKILL)

    def frozen(rank):
        sink = LateSink()
        sink.begin = lambda version: signal.raise_signal(signal.SIGSTOP)
        (tmp_path / f"frozen.{os.getpid()}").touch()
        reshard.Receiver(sink, address, options=reshard.Options(device="cuda")).receive()

    def healthy(rank):
        model = module()
        reshard.Receiver(model, address, replica=1, options=reshard.Options(timeout=5)).receive()
        assert_holds(model, 1)
        assert simulated_cuda.count("nccl groups") > 0

    lost = [simulated.job(frozen, first=1)] if fault_kind == "frozen" else []
    run(simulated.job(trainer), simulated.job(healthy, first=2), *lost)


@pytest.mark.parametrize("transport", ["automatic", "nccl"])
def test_replicas_on_gpus_share_a_connection(simulated, address, transport):
    trainer = simulated.job(train(address, replicas=3, transport=transport, fan_out=True))
    [sent], *engines = run(trainer, *(simulated.job(serve(address, replica=n), first=1 + n) for n in range(3)))
    # Its one ring serves all three.
    [[alone], _] = run(simulated.job(train(address, transport=transport)), simulated.job(serve(address), first=1))
    assert (sent[-1].replicas, sent[-1].buckets_sent) == ((0, 1, 2), alone[-1].buckets_sent)
    assert {received[-1].digest for [(received, _)] in engines} == {alone[-1].digest}


@pytest.mark.parametrize("is_connected", [False, True])
def test_nccl_is_refused_beside_the_trainers_collectives(simulated, address, is_connected):
    message = "a send that does not block cannot use NCCL"

    def trainer(rank):
        with reshard.Sender(module(version=1), address, options=options(transport="nccl")) as sender:
            if is_connected:
                sender.connect()
            trials = simulated_cuda.count("nccl groups")  # Connecting tries each link.
            refused(sender.send(1, blocking=False).result, message)
            assert simulated_cuda.count("nccl groups") == trials
            sender.send(1)

    def engine(rank):
        model = module()
        with reshard.Receiver(model, address, options=options()) as receiver:
            refused(receiver.receive, message)
            receiver.receive()
        assert_holds(model, 1)

    run(simulated.job(trainer, 2, distributed=True), simulated.job(engine, first=2))


@pytest.mark.parametrize("given", [{"device": "meta"}, {"device": "gpu"}, {"device": -1}, {"device_bytes": 1 << 20}])
def test_wrong_options(given):
    refused(lambda: reshard.Options(**given), f"{next(iter(given))} must be")


def test_a_gpu_that_pytorch_does_not_see(address):
    def test(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        refused(lambda: reshard.Sender(module("cpu"), address, options=options(device=0)), "PyTorch finds no GPU")

    run(Job(test, distributed=False))
