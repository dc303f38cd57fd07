"""Faults to put into an engine's rank, by inside.on_engine_ranks."""

from reshard._engines import TracedSink


def fail_the_next_commit(model):
    commit = TracedSink.commit

    def fail(sink, version):
        TracedSink.commit = commit
        raise RuntimeError("a fault")

    TracedSink.commit = fail


def spoil_after_the_next_commit(model):
    commit = TracedSink.commit

    def spoil(sink, version):
        TracedSink.commit = commit
        commit(sink, version)
        model.model.norm.weight.data[3] += 1

    TracedSink.commit = spoil
