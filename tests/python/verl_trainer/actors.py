"""Stands in for Ray's actors with forked processes, which need not import verl and the engines again.

As in Ray, an actor's methods run on one event loop, and a handle's `method.remote(...)` can be awaited.
"""

import asyncio
import contextlib
import inspect
import multiprocessing
import os
import tempfile
import threading
import traceback
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from multiprocessing.connection import Client, Listener
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


class ActorError(Exception):
    """Holds the text of the actor's traceback."""


class Reference(Future):
    def __await__(self):
        return asyncio.wrap_future(self).__await__()


class Handle:
    def __init__(self, path):
        self._path = str(path)

    def __getattr__(self, method):
        return SimpleNamespace(remote=lambda *args, **kwargs: self.apply(call, method, *args, **kwargs))

    def apply(self, function, *args, **kwargs):
        """Runs `function(actor, ...)` there."""
        reference = Reference()
        reference.set_running_or_notify_cancel()
        try:
            connection = Client(self._path)
            connection.send((function, args, kwargs))
        except ConnectionError:
            reference.set_exception(ActorError("the actor is dead"))
            return reference

        def collect():
            with connection:
                try:
                    result, error = connection.recv()
                except (EOFError, OSError):
                    result, error = None, "the actor died"
            reference.set_exception(ActorError(error)) if error else reference.set_result(result)

        threading.Thread(target=collect, daemon=True).start()
        return reference


def call(actor, name, /, *args, **kwargs):
    return getattr(actor, name)(*args, **kwargs)


def get(references):
    done, pending = wait(references, timeout=300, return_when=FIRST_EXCEPTION)
    for reference in done:
        reference.result()
    assert not pending, "an actor did not answer"
    return [reference.result() for reference in references]


async def serve(listener, make):
    actor = []

    async def answer(connection):
        with connection:
            try:
                function, args, kwargs = connection.recv()
                if not actor:
                    actor.append(make())
                result = function(actor[0], *args, **kwargs)
                connection.send((await result if inspect.isawaitable(result) else result, None))
            except Exception:
                connection.send((None, traceback.format_exc()))

    tasks = []
    while True:
        tasks.append(asyncio.create_task(answer(await asyncio.to_thread(listener.accept))))


class Cluster(contextlib.ExitStack):
    def __enter__(self):
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._processes = {}
        self.enter_context(mock.patch("ray.get", get))
        self.enter_context(mock.patch("ray.get_actor", self.get_actor))
        self.enter_context(mock.patch("ray.get_runtime_context", lambda: mock.Mock(get_job_id=self.job_id)))
        return self

    def job_id(self):
        return self._folder.name

    def get_actor(self, name):
        assert (self._folder / name).exists(), f"there is no actor {name}"
        return Handle(self._folder / name)

    def kill(self, handle):
        process = self._processes[handle._path]
        process.kill()
        process.join()

    def start(self, name, make, **environment):
        """The actor is `make()`, which runs at the first call."""
        listener = self.enter_context(Listener(str(self._folder / name), backlog=16))

        def main():
            os.environ.update({key: str(value) for key, value in environment.items()})
            asyncio.run(serve(listener, make))

        process = multiprocessing.get_context("fork").Process(target=main)
        process.start()
        listener._listener._socket.close()  # So that nothing is left to listen once the actor has died.
        handle = self.get_actor(name)
        self._processes[handle._path] = process
        self.callback(self.kill, handle)
        return handle


class WorkerGroup:
    """The two ways of dispatching that verl's checkpoint manager uses."""

    def __init__(self, worker_handles, **_):
        self.workers = worker_handles
        self.world_size = len(worker_handles)

    def update_weights(self, **kwargs):
        return [worker.update_weights.remote(**kwargs) for worker in self.workers]

    def execute_checkpoint_engine(self, *args, **kwargs):
        return [
            worker.execute_checkpoint_engine.remote(
                *(values[rank] for values in args), **{name: values[rank] for name, values in kwargs.items()}
            )
            for rank, worker in enumerate(self.workers)
        ]

    def apply(self, function, *args):
        return get([worker.apply(function, *args) for worker in self.workers])
