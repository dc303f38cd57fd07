"""A trainer that holds only the language model of what the real SGLang serves."""

from functools import partial

import launching
import shrinking
from checkpoints import assert_serves
from jobs import Job, run
from reshard.sglang import LOADER, Updater, update_weights
from toys import failure_of
from updating import server

WHOLE, TEXT = "Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"


def test_a_language_model_updates_its_part_at_every_level_until_the_rest_is_lost(tmp_path):
    config = shrinking.config_of(WHOLE, text_config={"sliding_window": 8}, vision_config={"vision_use_head": False})
    whole = shrinking.build(WHOLE, config)
    shrinking.save_as_published(whole, tmp_path / "0")
    trainers = {level: shrinking.build(TEXT, config.text_config, level) for level in (1, 2, 3)}
    for level, trainer in trainers.items():
        shrinking.save_as_published(shrinking.with_language_model(whole, trainer), tmp_path / str(level))

    def update(level, model, asleep=False, **arguments):
        if level == 1:
            return update_weights(iter(model.state_dict().items()), server(running), level, asleep=asleep)
        with Updater(model, server(running), level=level, **arguments) as updater:
            return updater.update(level, asleep=asleep)

    def train(rank):
        for level, trainer in trainers.items():
            report = update(level, trainer)
            assert level == 1 or report.left_unchanged == ("multi_modal_projector", "vision_tower")
            assert_serves(running, tmp_path / str(level))
        for level in 2, 3:
            report = update(level, trainers[3], exclude=["model.norm.*"])
            assert "language_model.model.norm.weight" in report.left_unchanged
        assert_serves(running, tmp_path / "3")

        for level, trainer in trainers.items():
            running.http("release_memory_occupation", {})
            for asleep in True, False:  # The first attempt wakes it, and leaves it incomplete.
                failure = failure_of(partial(update, level, trainer, asleep))
                assert "does not send multi_modal_projector, vision_tower" in failure
                assert running.version() == "incomplete"
            assert update(3, whole).left_unchanged == ()
            assert_serves(running, tmp_path / "3")

    arguments = dict(custom_weight_loader=[LOADER], enable_multimodal=True, attention_backend="torch_native")
    with launching.server(tmp_path / "0", **arguments) as running:
        run(Job(train, distributed=False))
