"""Jobs whose ranks return how they failed."""

import reshard
from jobs import Job
from toys import Columns, Rows, failure_of

BRIEF = reshard.Options(timeout=2)


def failing_trainer(address, ranks=2, source=Rows, **settings):
    return Job(lambda rank: failure_of(lambda: reshard.Sender(source(rank, ranks), address, **settings).send(1)), ranks)


def failing_engine(address, ranks, world_size=None, **settings):
    def engine(rank):
        sink = Columns(rank, world_size or ranks)
        place = {"rank": rank, "world_size": world_size or ranks} | settings
        failure = failure_of(reshard.Receiver(sink, address, **place).receive)
        assert sink.is_untouched()
        return failure

    return Job(engine, ranks, distributed=False)


def assert_all(jobs, kind, *phrases):
    for failure in (failure for job in jobs for failure in job):
        assert failure.startswith(f"{kind}: "), failure
        assert all(phrase in failure for phrase in phrases), failure
