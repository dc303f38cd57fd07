"""`sync` and `bench`, alone and under mpirun."""

import json
import os
import shutil
import unittest

from support import BAD_INPUT, CHECKPOINTS, MODELS, ProgramTest, floats, read_files, read_tensors

LLAMA = MODELS / "llama"
MIXTRAL = MODELS / "mixtral"
MPIEXEC = os.environ.get("RESHARD_MPIEXEC", shutil.which("mpirun"))
os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")


def mpirun(processes):
    return MPIEXEC, "--oversubscribe", "-n", processes


class LiveTest(ProgramTest):
    def assert_syncs_as_convert(self, model, to, *words, **options):
        """Returns the figures."""
        self.convert(model, "--overwrite", to=to)
        synced = self.scratch / "synced"
        figures = self.json_of("sync", model, "--to", to, "-o", synced, "--overwrite", *words, **options)
        self.assert_same(read_files(synced), read_files(self.out))
        return figures


class AloneTest(LiveTest):
    def test_from_each_trainers_layout(self):
        for source in ("fsdp1:shard=3", "fsdp2:shard=2,tp=2", "megatron:tp=2,dp=2,ep=2"):
            with self.subTest(source):
                figures = self.assert_syncs_as_convert(MIXTRAL, "vllm:tp=2", "--from", source, "--updates", 2)
                self.assertEqual((figures["processes"], figures["updates"], figures["wire_bytes"]), (1, 2, 0))

    def test_to_stages_and_data_parallel_ranks(self):
        self.assert_syncs_as_convert(MIXTRAL, "vllm:tp=2,pp=2,dp=2", "--from", "fsdp2:shard=3")

    def test_from_each_kind_of_checkpoint(self):
        for case in ("fsdp1-s3", "dcp-s3", "bin-indexed", "megatron-tp2-ep2-etp1", "megatron015-dist", "vllm-tp2"):
            with self.subTest(case):
                self.assert_syncs_as_convert(CHECKPOINTS / f"mixtral--{case}", "vllm:tp=4,ep=4")

    def test_exclude(self):
        critic = self.make_variant("critic", "llama", {"v_head.bias": floats(1)})
        self.assertIn("v_head.bias", self.reshard("sync", critic, "--to", "vllm", status=BAD_INPUT).stderr)
        self.reshard("sync", critic, "--to", "hf", "--exclude", "v_head.*", "-o", self.out)
        self.assert_same(read_tensors(self.out), read_tensors(LLAMA))

    def test_a_trainers_layout_does_not_drop_a_value_head_unasked(self):
        critic = self.make_variant("critic", "llama", {"v_head.bias": floats(1)})
        done = self.reshard("sync", critic, "--from", "fsdp2:shard=2", "--to", "hf", status=BAD_INPUT)
        self.assertRegex(done.stderr, "as 'fsdp2:shard=2'.*v_head.bias")

    def test_the_last_update_has_seconds_and_whole_counts(self):
        times = [f"{name}_seconds" for name in ("prepare", "stream", "commit", "pause", "lag")]
        counts = ["slowest_process", "bytes_sent", "bytes_received", "buckets_sent", "working_bytes", "device_bytes"]
        figures = self.json_of("sync", LLAMA, "--to", "hf")["last_update"]
        types = {name: type(value) for name, value in figures.items()}
        self.assertEqual(types, dict.fromkeys(times, float) | dict.fromkeys(counts, int))

    def test_what_cannot_be_done_is_refused(self):
        for words, mention in ((("--deliver", "tensors"), "hf"), (("--placement", "separate"), "mpirun")):
            done = self.reshard("sync", LLAMA, "--to", "vllm", "-o", self.out, *words, status=BAD_INPUT)
            self.assertIn(mention, done.stderr)
            self.assert_no_output()


@unittest.skipUnless(MPIEXEC, "the program was built without MPI, or there is no mpirun")
class MpirunTest(LiveTest):
    def test_each_transport_with_tiny_buckets(self):
        for transport, processes in (("shm", 2), ("mpi", 3)):
            with self.subTest(transport):
                words = ("--from", "fsdp1:shard=5", "--transport", transport, "--bucket-size", "4KiB", "--updates", 2)
                figures = self.assert_syncs_as_convert(LLAMA, "vllm:tp=4", *words, launcher=mpirun(processes))
                self.assertEqual(figures["processes"], processes)
                self.assertGreaterEqual(figures["buckets"], figures["wire_bytes"] / 4096)
                self.assertGreater(figures["wire_bytes"], 0)

    def test_whole_tensors_from_a_checkpoint_to_separate_processes(self):
        words = ("--deliver", "tensors", "--placement", "separate")
        figures = self.assert_syncs_as_convert(CHECKPOINTS / "mixtral--fsdp2-s3", "hf", *words, launcher=mpirun(3))
        self.assertGreaterEqual(figures["wire_bytes"], figures["target_bytes"])

    def test_bad_input_ends_every_process(self):
        done = self.reshard("sync", LLAMA, "--to", "vllm:tp=3", "-o", self.out, launcher=mpirun(2), status=BAD_INPUT)
        self.assertIn("tp=3", done.stderr)
        self.assert_no_output()

    def test_bench_reports_its_times(self):
        pair = ("--from", "fsdp2:shard=2", "--to", "vllm:tp=2")
        figures = self.json_of("bench", LLAMA, *pair, "--master-dtype", "fp32", "--updates", 3, launcher=mpirun(2))
        for key in ("seconds", "floor_seconds", "plan_seconds"):
            self.assertGreater(figures[key], 0, key)
        for key in ("prepare_seconds", "stream_seconds", "commit_seconds", "pause_seconds", "bytes_sent"):
            self.assertGreater(figures["last_update"][key], 0, key)
        self.assertIn(figures["last_update"]["slowest_process"], (0, 1))
        self.assertEqual(figures["target_bytes"], sum(self.json_of("plan", LLAMA, *pair)["target"]["bytes_by_rank"]))

    def test_a_delta_of_one_percent_takes_a_fiftieth_of_the_bytes(self):
        config = self.scratch / "config.json"
        config.write_text(json.dumps(json.loads((LLAMA / "config.json").read_text()) | {"vocab_size": 50_000}))
        bench = ("bench", config, "--from", "fsdp2:shard=2", "--to", "vllm:tp=2", "--placement", "separate")
        bench += ("--dtype", "bf16", "--updates", 3)
        dense, delta = (self.json_of(*bench, *flag, launcher=mpirun(2)) for flag in ((), ("--delta", 0.01)))
        self.assertEqual(delta["digest"], dense["digest"])
        self.assertTrue(50 <= dense["wire_bytes"] / delta["wire_bytes"] <= 70, (dense, delta))
