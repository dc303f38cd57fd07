from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

import torch

from reshard._errors import Error, InputError, SystemError
from reshard._report import Report
from reshard._transfer.lease import WeightLease
from reshard._transfer.membership import ReplicaLinks
from reshard._transfer.memory.writes import awaiting_release
from reshard._transfer.scheduler import TransferScheduler
from reshard._utils.deadline import fulfil, in_background
from reshard._utils.lifetime import Lifetime
from reshard._utils.log import log, log_update


class Sending:
    """An update that is under way. Until `wait_released` or `result` returns, the weights must not change."""

    def __init__(self, links: ReplicaLinks, lifetime: Lifetime, lease: WeightLease, chosen: list[int] | None) -> None:
        self._links = links
        self._lifetime = lifetime
        self._version, self._released = lease.version, lease.released
        self._scheduler = TransferScheduler(links, chosen, lease)
        self._future: Future[Report] = Future()
        self._is_collected = False  # Someone has asked for the outcome, and so answers for a failure.

    def wait_released(self, timeout: float | None = None) -> bool:
        """Waits until the weights may change again, and returns whether they may. The update can still fail."""
        self._lifetime.check()
        try:
            with awaiting_release():
                return self._released.wait(timeout)
        except BaseException:
            self.cancel()
            raise

    def done(self) -> bool:
        """Whether the update has ended, well or not, so that `result` will not wait."""
        return self._future.done()

    def result(self) -> Report:
        """Waits until every replica has committed, or raises what went wrong."""
        self._lifetime.check()
        self._is_collected = True
        try:
            with awaiting_release():
                wait([self._future])
        except BaseException:
            self.cancel()
            raise
        if any(link.sinks for _, link in self._links.items()):
            torch.clear_autocast_cache()  # This thread may be the engine's.
        return self._future.result()

    def result_of(self, replica: int) -> Report:
        """Waits for one replica alone, on any thread. The next `send` then raises no failure of this update."""
        self._is_collected = True
        outcome = self._scheduler.outcome_of(replica)
        wait([outcome, self._future], return_when=FIRST_COMPLETED)
        if not outcome.done():
            self._future.result()
            raise InputError(f"replica {replica} had no part in the update")
        return outcome.result()

    def cancel(self) -> None:
        """Fails what is left of the update, and waits for its end. The next update connects anew."""
        if not self.done():
            self._is_collected = True
            self._links.interrupt()
            wait([self._future])
            self._links.close()

    def _start(self, *, blocking: bool, logs: bool) -> None:
        if blocking:
            fulfil(self._future, partial(self._run, logs))
            return
        try:
            # Not a daemon: a program's last update is seen through, even if nothing waits for it.
            in_background(partial(fulfil, self._future, partial(self._run_in_background, logs)), daemon=False)
        except SystemError as error:  # There is no thread for it.
            self._is_collected = True
            self._future.set_exception(error)
            self._scheduler.abandon(error)
            raise

    def _run(self, logs: bool) -> Report:
        try:
            report = self._scheduler.run()
        except Error as error:
            if logs and error.report:  # Other replicas have been updated.
                log_update(error.report)
            raise
        assert report
        if logs:
            log_update(report)
        return report

    def _run_in_background(self, logs: bool) -> Report:
        try:
            with self._lifetime.call(self._links.interrupt):
                return self._run(logs)
        except Exception as error:
            if not self._is_collected:  # The program may end before it asks how the update went.
                log.error("reshard failed to send version %d: %s", self._version, error)
            raise

    def _finish(self) -> None:
        """Waits for the end. A failure that nobody has asked about must not be lost."""
        if not self._is_collected:
            self.result()
        wait([self._future])
