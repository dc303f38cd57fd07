"""Servers that pass an update on to one another."""

import os
import signal
from contextlib import ExitStack

import pytest

import launching
import reshard
from checkpoints import Trainer, assert_serves, versions
from jobs import Job, run
from reshard._transfer.callbacks import SinkCallbacks
from reshard.sglang import LOADER, Updater
from updating import generate, server


@pytest.mark.parametrize("staged", [False, True])
def test_servers_share_an_update_and_outlast_one_that_dies_in_it(staged, tmp_path):
    folders = versions("qwen3", tmp_path)

    def die_in_version_2():
        def commit(port, version, original=SinkCallbacks.commit):
            if version == 2:
                os.killpg(0, signal.SIGKILL)  # The server's own group.
            original(port, version)

        SinkCallbacks.commit = commit

    def train(rank):
        options = reshard.Options(fan_out=True, timeout=60)
        updater = Updater(Trainer(folders), [server(one) for one in servers], staged=staged, options=options)
        assert updater.update(1).replicas == (0, 1, 2)
        assert updater._transfer.sender._links[0].fan_out.replicas == (0, 1, 2)
        for one in servers:
            assert_serves(one, folders[1])
        with pytest.raises(reshard.Error, match="2 of the 3 engines now have version 2"):
            updater.update(2)
        for one in servers[1:]:
            assert generate(one)["weight_version"] == "2"
            assert_serves(one, folders[2])

    with ExitStack() as stack:
        servers = [
            stack.enter_context(launching.server(folders[0], custom_weight_loader=[LOADER], **more))
            for more in ({"before": die_in_version_2}, {}, {})
        ]
        run(Job(train, 2))
