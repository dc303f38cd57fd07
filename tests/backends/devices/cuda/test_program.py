"""`--device cuda` and `doctor`, on a GPU or over the simulator. With neither, it reports a skip."""

import json
import os
import shutil
import subprocess
import sys
import unittest

from support import BAD_INPUT, CHECKPOINTS, PROGRAM, ROOT, TIME_LIMIT
from test_fp8 import CONFIG, FP8
from test_live import LLAMA, MIXTRAL, MPIEXEC, LiveTest, mpirun

SKIPPED = 77
IS_SIMULATED = "RESHARD_SIMULATED" in os.environ
simulated = unittest.skipUnless(IS_SIMULATED, "it needs the simulator's faults, or its four GPUs")
launched = unittest.skipUnless(MPIEXEC, "the program was built without MPI, or there is no mpirun")


def with_faults(faults):
    return {"env": os.environ | {"RESHARD_SIMULATED_FAULTS": faults}}


class DeviceTest(LiveTest):
    def test_sync_writes_what_convert_does(self):
        figures = self.assert_syncs_as_convert(MIXTRAL, "vllm:tp=2", "--from", "fsdp1:shard=3", "--device", "cuda")
        self.assertGreater(figures["device_bytes"], 0)
        self.assertEqual(figures["digest"], self.json_of("inspect", MIXTRAL, "--digest")["digest"])

    def test_whole_tensors_from_a_checkpoint_on_disk(self):
        words = ("--deliver", "tensors", "--bucket-size", "4KiB", "--device", "cuda")
        self.assert_syncs_as_convert(CHECKPOINTS / "mixtral--fsdp2-s3", "hf", *words)

    def test_bench_checks_a_cast_and_times_a_copy_on_the_device(self):
        pair = ("--from", "fsdp2:shard=2", "--to", "vllm:tp=2")
        figures = self.json_of("bench", LLAMA, *pair, "--master-dtype", "fp32", "--updates", 2, "--device", "cuda:0")
        self.assertGreater(figures["floor_seconds"], 0)
        self.assertEqual(figures["device"] == "Simulated GPU", IS_SIMULATED)

    def test_bench_checks_what_was_quantised(self):
        config = self.scratch / "config.json"
        config.write_text(json.dumps(CONFIG))
        for trainer in "fsdp2:shard=3", "fsdp1:shard=5", "megatron:tp=2":
            with self.subTest(trainer):
                words = ("bench", config, "--from", trainer, "--to", "vllm:tp=2", *FP8, "--updates", 1)
                on_gpu = self.json_of(*words, "--device", "cuda:0", launcher=mpirun(2) if MPIEXEC else ())
                self.assertEqual(on_gpu["digest"], self.json_of(*words)["digest"])

    def test_a_gpu_that_is_not_there_is_refused(self):
        done = self.reshard("sync", LLAMA, "--to", "vllm", "-o", self.out, "--device", "cuda:99", status=BAD_INPUT)
        self.assertIn("there is no GPU 99", done.stderr)
        self.assert_no_output()

    def between_processes(self, processes, *words):
        words = ("--from", "fsdp2:shard=3", "--bucket-size", "4KiB", "--updates", 2, *words)
        figures = self.assert_syncs_as_convert(LLAMA, "vllm:tp=4", *words, launcher=mpirun(processes))
        self.assertGreater(figures["wire_bytes"], 0)

    @launched
    def test_two_processes_on_one_gpu(self):
        self.between_processes(2, "--device", "cuda:0", "--placement", "separate", "--free-device-memory")

    @launched
    def test_over_mpi_through_host_memory(self):
        self.between_processes(2, "--device", "cuda", "--transport", "mpi")

    @launched
    @simulated
    def test_over_nccl(self):
        self.between_processes(3, "--device", "cuda", "--transport", "nccl", "--device-memory", "2MiB")

    @launched
    @simulated
    def test_denied_ipc_is_a_warning(self):
        words = ("bench", LLAMA, "--from", "fsdp2:shard=2", "--to", "vllm:tp=2", "--updates", 1, "--device", "cuda")
        done = self.reshard(*words, launcher=mpirun(2), **with_faults("no ipc import"))
        self.assertRegex(done.stderr, "warning: process 0: CUDA IPC does not reach process 1.*NOT_PERMITTED")

    @simulated
    def test_the_benchmark_runs(self):
        self.out.mkdir()
        for name, model in ("dense", LLAMA), ("moe", MIXTRAL):
            shutil.copy(model / "config.json", self.out / f"{name}.json")
        command = [sys.executable, ROOT / "benchmarks/gpu.py", "--configs", self.out, "--program", PROGRAM]
        said = subprocess.check_output(command, text=True, timeout=10 * TIME_LIMIT)
        self.assertEqual(said.count(" MiB |"), 8 if MPIEXEC else 5)
        self.assertIn("On Simulated GPU", said)

    def test_doctor_tries_the_gpu(self):
        findings = self.json_of("doctor")
        self.assertTrue(findings["cuda:0"]["works"] and findings["ipc"]["works"], findings)
        if IS_SIMULATED:
            self.assertRegex(findings["nccl"]["detail"], r"^version 2\.\d+\.\d+; sent")
            self.assertEqual({name for name, found in findings.items() if not found["works"]} - {"mpi"}, set())

    @simulated
    def test_doctor_says_why_not(self):
        for fault, name, reason in (
            ("no ipc export", "ipc", "cuIpcGetMemHandle failed"),
            ("no peer access", "ipc:0-1", "cuIpcOpenMemHandle failed"),
            ("nccl cannot join", "nccl", "NCCL failed"),
            ("old gpu", "cuda:0", "compute capability 7.0"),
        ):
            with self.subTest(fault):
                findings = self.json_of("doctor", **with_faults(fault))
                self.assertEqual((findings["cuda"]["works"], findings[name]["works"]), (True, False))
                self.assertIn(reason, findings[name]["detail"])


if __name__ == "__main__":
    driver = json.loads(subprocess.check_output([PROGRAM, "doctor", "--json"], timeout=10 * TIME_LIMIT))["cuda"]
    if not driver["works"] and not IS_SIMULATED:
        print(f"SKIPPED: there is no GPU: {driver['detail']}")
        sys.exit(SKIPPED)
    unittest.main()
