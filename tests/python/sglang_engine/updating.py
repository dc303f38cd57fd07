"""What the tests of updates do to a running server, and the requests that they expect of it."""

from checkpoints import Trainer
from launching import ADMIN_KEY, API_KEY
from reshard.sglang import Server, Updater, update_weights

NORM, UP = "model.norm.weight", "model.layers.3.mlp.up_proj.weight"
BEFORE = ["pause_generation", "update_weight_version", "begin_weight_update"]
AFTER = ["end_weight_update", "flush_cache", "update_weight_version", "continue_generation"]


def server(running):
    return Server(running.url, api_key=API_KEY, admin_api_key=ADMIN_KEY)


def update(level, weights, engines, version, asleep=False, **keywords):
    """One update from `weights`, which is a folder or a dictionary."""
    trainer = Trainer([weights] * (version + 1))
    if level == 1:
        return update_weights(trainer.checkpoints[0].items(), engines, version, asleep=asleep, **keywords)
    with Updater(trainer, engines, level=level, **keywords) as updater:
        return updater.update(version, asleep=asleep)


def generate(running, timeout=60):
    request = {
        "input_ids": [5, 6, 7],
        "sampling_params": {"max_new_tokens": 4, "temperature": 0},
        "return_logprob": True,
    }
    return running.http("generate", request, key=API_KEY, timeout=timeout)["meta_info"]
