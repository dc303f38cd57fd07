"""Engines that pass an update on to one another."""

import vllm_ranks  # noqa: F401

# isort: split
import reshard
from checkpoints import MODELS, Files, versions
from jobs import Job, run
from reshard.vllm import Updater
from test_updater import started, state_of


def test_two_engines_share_a_connection(tmp_path):
    folders = versions(MODELS / "qwen3", tmp_path)
    options = reshard.Options(fan_out=True, timeout=60)

    def train(rank):
        with (
            started(folders[0]) as first,
            started(folders[0]) as second,
            Updater(Files(folders), [first, second], options=options) as updater,
        ):
            for version in (1, 2):
                assert updater.update(version).replicas == (0, 1)
                assert updater._transfer.sender._links[0].fan_out.replicas == (0, 1)
                assert {state_of(llm, folders[version]) for llm in (first, second)} == {(str(version), True, True)}
            assert updater.audit().version == 2

    run(Job(train, distributed=False))
