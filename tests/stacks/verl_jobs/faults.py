"""Faults to put into an engine's rank, by inside.on_engine_ranks."""

from reshard._engines import EngineSink


def fail_the_next_commit(model):
    commit = EngineSink.commit

    def fail(sink, version):
        EngineSink.commit = commit
        raise RuntimeError("a fault")

    EngineSink.commit = fail


def spoil_after_the_next_commit(model):
    commit = EngineSink.commit

    def spoil(sink, version):
        EngineSink.commit = commit
        commit(sink, version)
        model.model.norm.weight.data[3] += 1

    EngineSink.commit = spoil
