"""Stops verl's trainer after each update, and at the end, to run what main_ppo.Job sends. verl imports it."""

import functools
import os
import traceback
from multiprocessing.connection import Client

import cloudpickle
import wrapt

SOCKET = "BREAKPOINT_SOCKET"


class JobError(Exception):
    """With the traceback from within the job."""


@functools.cache
def _connection():
    return Client(os.environ[SOCKET])


def _stop(trainer, step):
    connection = _connection()
    connection.send_bytes(cloudpickle.dumps(step))
    while request := connection.recv_bytes():
        try:
            function, arguments, keywords = cloudpickle.loads(request)
            answer = function(trainer, *arguments, **keywords), None
        except Exception:
            answer = None, traceback.format_exc()
        connection.send_bytes(cloudpickle.dumps(answer))


def _then_stop(is_update):
    def call(method, trainer, arguments, keywords):
        method(*arguments, **keywords)
        _stop(trainer, trainer.global_steps if is_update else None)

    return call


@wrapt.when_imported("verl.trainer.ppo.v1")
def _add_breakpoints(module):
    wrapt.wrap_function_wrapper(module.PPOTrainer, "fit", _then_stop(is_update=False))
    for mode in "sync", "separate_async":
        for hook in "on_init_end", "on_step_end":
            wrapt.wrap_function_wrapper(module.get_trainer_cls(mode), hook, _then_stop(is_update=True))
