"""Which weights a folder stands for, and that each command says so."""

import json
import os
import re
import shutil
from pathlib import Path

from support import BAD_INPUT, CHECKPOINTS, MODELS, ProgramTest, floats, read_tensors, widened, write_tensors

FSDP, DCP, WHOLE = CHECKPOINTS / "mixtral--fsdp2-s3", CHECKPOINTS / "mixtral--dcp-s3", MODELS / "mixtral"
TORCH_FILE, TORCH_PARTS = FSDP / "model_world_size_3_rank_0.pt", CHECKPOINTS / "mixtral--bin-indexed"
TRACKER = "latest_checkpointed_iteration.txt"


class ChoiceTest(ProgramTest):
    def make_run(self, saves):
        """A folder with other weights at its top, and `saves` below."""
        shutil.rmtree(self.scratch / "run", ignore_errors=True)
        norm = read_tensors(WHOLE)["model.norm.weight"]
        run = self.make_variant("run", "mixtral", {"model.norm.weight": norm._replace(data=bytes(len(norm.data)))})
        for place, save in saves.items():
            (run / place).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if save.is_dir() else shutil.copy)(save, run / place)
        return run

    def test_the_trained_weights_win(self):
        for place, save, kind in (
            ("global_step_5/actor", FSDP, "fsdp"),
            ("iter_0000005", DCP, "dcp"),
            ("global_step_5", WHOLE, "safetensors"),
            ("dist_ckpt", DCP, "dcp"),
            ("model/dist_ckpt", DCP, "dcp"),
            ("pytorch_model_fsdp_0", DCP, "dcp"),
        ):
            with self.subTest(place):
                run = self.make_run({place: save})
                self.assertIn(f"read {run / place} ({kind})", self.convert(run, "--overwrite").stdout)
                self.assert_same(read_tensors(self.out), read_tensors(WHOLE))

    def test_where_there_is_no_telling_the_choice_is_the_users(self):
        for saves in (
            {"global_step_5/actor": FSDP, "global_step_10/actor": FSDP},
            {"checkpoint-500": WHOLE},
            {"huggingface": WHOLE},
            {"checkpoints/global_step_5/actor": FSDP},
            {"checkpoint/step-100": DCP},
            {"final": DCP},
            {"final": WHOLE},
            {"checkpoint-final": WHOLE},
            {"global_step500": WHOLE},
            {"global_step500_hf": WHOLE},
            {"checkpoints/project/experiment/global_step_5/actor": FSDP},
            {"checkpoints/500": WHOLE},
            {"optimized/huggingface": TORCH_PARTS},
            {"checkpoints/last.ckpt": TORCH_FILE},
            {"last.ckpt": TORCH_FILE},
            {"sft/consolidated.safetensors": WHOLE / "model.safetensors"},
        ):
            with self.subTest(saves):
                run = self.make_run(saves)
                self.assert_refused(run, mentions=min(saves).removesuffix("/actor"))
                found = self.json_of("inspect", run / "model.safetensors")
                self.assertEqual((found["folder"], found["format"]), (str(run), "safetensors"))

    def test_a_folder_with_no_weights_of_its_own_says_what_to_name(self):
        for step in 2, 4:
            shutil.copytree(WHOLE, self.scratch / f"run/checkpoint-{step}")
        self.assertIn(
            "checkpoint-2, checkpoint-4", self.reshard("inspect", self.scratch / "run", status=BAD_INPUT).stderr
        )
        self.assertIn("hf download", self.reshard("inspect", "Qwen/Qwen3-8B", status=BAD_INPUT).stderr)

    def test_the_candidates_are_listed_also_behind_links(self):
        run = self.make_run({"a": WHOLE, "b/c": DCP})
        (run / "linked").symlink_to(FSDP)
        (run / "b/loop").symlink_to(run)
        self.assert_refused(run, mentions=f"in {run}/a, {run}/linked, {run}/b/c; .* or else {run}/model.safetensors")

    def test_a_save_that_was_picked_does_not_hide_another(self):
        for start, tracker, later in (
            ("release", None, "checkpoint-500"),
            ("release", "release", "iter_0000009"),
            ("iter_0000000", "0", "iter_0000009"),
            ("iter_0000001", "1", "sft/iter_0000009"),
            ("global_step_0/actor", None, "final"),
            ("actor", None, "checkpoints/global_step_5/actor"),
        ):
            with self.subTest(start=start, later=later):
                run = self.make_run({start: DCP, later: DCP})
                (run / "model.safetensors").unlink()
                if tracker:
                    (run / TRACKER).write_text(tracker)
                self.assert_refused(run, mentions=f"others in {run / later};")
        self.assert_refused(self.make_run({"release": DCP}), mentions="others in .*run/model.safetensors;")

    def test_an_adapter_below_is_not_left_out_in_silence(self):
        run = self.make_run({"any/name/adapter_config.json": WHOLE / "config.json"})
        self.assert_refused(run, mentions="any/name .a PEFT adapter, for --lora")
        self.convert(run / "model.safetensors")

    def test_a_merged_adapter_is_not_copied(self):
        run, module = self.make_run({}), "base_model.model.model.layers.0.self_attn.q_proj"
        rows, columns = read_tensors(WHOLE)["model.layers.0.self_attn.q_proj.weight"].shape
        factors = {
            f"{module}.lora_A.weight": floats(*[1] * columns)._replace(shape=[1, columns]),
            f"{module}.lora_B.weight": floats(*[1] * rows)._replace(shape=[rows, 1]),
        }
        write_tensors(self.scratch, factors)
        (self.scratch / "model.safetensors").rename(run / "adapter_model.safetensors")
        (run / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
        shutil.copytree(run, run / "checkpoint-5", ignore=shutil.ignore_patterns("model.*"))
        self.convert(run, "--lora", run)
        self.assertEqual(sorted(os.listdir(self.out)), ["config.json", "model.safetensors"])

    def test_what_reshard_made_from_a_model_does_not_get_in_its_way(self):
        run = self.make_run({"shards": CHECKPOINTS / "mixtral--vllm-tp2"})
        for command, to, name in ("convert", "hf", "final"), ("sync", "hf", "best"), ("convert", "vllm:pp=2", "last"):
            self.reshard(command, run, "--to", to, "-o", run / name)
        self.assertEqual(self.json_of("inspect", run)["folder"], str(run))

    def test_the_rest_of_a_download_does_not_get_in_the_way(self):
        others = "original/consolidated.00.pth", "consolidated.00.pth", "metal/model.bin", "openvino/openvino_model.bin"
        run = self.make_run(
            dict.fromkeys(others, TORCH_FILE) | dict.fromkeys(("2_Dense", ".cache/a", "hub/models--a--b/c"), WHOLE)
        )
        self.make_model("run/projector", {"weight": floats(1, 2)})
        (run / "projector/tokens.bin").write_bytes(bytes(1 << 20))
        self.assertEqual(self.json_of("inspect", run)["folder"], str(run))

    def test_a_runs_own_parts_do_not_get_in_the_way(self):
        run = self.make_run(
            {f"global_step_{step}/{role}": FSDP for step in (0, 5, 10) for role in ("actor", "critic")}
            | {"global_step_5/actor/merged": WHOLE, "global_step_5/actor/optimizer/dist_ckpt": DCP}
        )
        (run / TRACKER).write_text("5")
        (run / "best").symlink_to("global_step_10")
        for folder in run, run / "global_step_5", run / "global_step_5/actor":
            self.assertEqual(self.json_of("inspect", folder)["folder"], str(run / "global_step_5/actor"))
        run = self.make_run(dict.fromkeys(("optimizer.pt", "global_step500/mp_rank_00_model_states.pt"), TORCH_FILE))
        self.assert_refused(run, mentions="global_step500")
        step = run.rename(self.scratch / "checkpoint-500")
        self.assertEqual(self.json_of("inspect", step)["folder"], str(step))

    def test_a_tree_that_is_too_large_to_search_is_refused(self):
        run = self.make_run({})
        for number in range(100_000):
            if number % 1000 == 0:
                first = run / f"data/{number}/first"
                first.parent.mkdir(parents=True)
                first.touch()
            os.link(first, f"{first}{number}")
        self.assert_refused(run, mentions="more than 100000 files and folders.*run/model.safetensors")
        self.convert(run / "model.safetensors")

    def test_two_formats_in_one_folder_must_have_the_same_weights(self):
        for name, whole, other in (
            ("pytorch_model.bin", "gpt2--safetensors", "gpt2--bin"),
            ("pytorch_model_fsdp.bin", "gpt2--safetensors", "gpt2--bin"),
            ("pytorch_model.bin.index.json", WHOLE, TORCH_PARTS),
        ):
            with self.subTest(name):
                both = shutil.copytree(CHECKPOINTS / other, self.scratch / name / "both")
                if not (both / name).exists():
                    (both / "pytorch_model.bin").rename(both / name)
                tensors = read_tensors(CHECKPOINTS / whole)
                for stored in tensors, {key: widened(tensor) for key, tensor in tensors.items()}:
                    write_tensors(both, stored)
                    self.assertEqual(self.json_of("inspect", both)["format"], "safetensors")
                key = max(key for key in tensors if key.endswith("weight"))
                write_tensors(both, tensors | {key: tensors[key]._replace(data=tensors[key].data[:-2] + b"\1\1")})
                self.assert_refused(both, mentions=f"differ in {key}.*name .*model.safetensors or .*{name}")
                self.reshard("verify", both / name, CHECKPOINTS / whole)

    def test_what_a_download_has_left_of_the_other_format_is_no_save(self):
        run = self.make_run({"pytorch_model.bin.index.json": TORCH_PARTS / "pytorch_model.bin.index.json"})
        shutil.copy(CHECKPOINTS / "odd--bin-legacy/pytorch_model.bin", run)
        (run / "pytorch_model-00001-of-00002.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
        self.convert(run)

    def test_a_trainers_files_do_not_win_over_a_save_below_them(self):
        run = shutil.copytree(DCP, self.scratch / "start")
        shutil.copytree(DCP, run / "critic")
        self.assertEqual(self.json_of("inspect", run)["folder"], str(run))
        shutil.copytree(WHOLE, run / "checkpoint-500")
        self.assert_refused(run, mentions="checkpoint-500")

    def test_of_two_trainers_saves_either_can_be_named(self):
        run = shutil.copytree(DCP, self.scratch / "both")
        shutil.copytree(DCP, run / "iter_0000009")
        refusal = self.reshard("inspect", run, status=BAD_INPUT).stderr
        self.assertIn(f"others in {run / '.metadata'};", refusal)
        for file in run / ".metadata", Path(re.search(r"or else (\S+)", refusal)[1]):
            self.assertEqual(self.json_of("inspect", file)["folder"], str(file.parent))

    def test_one_file_beside_the_parts_of_another_save_is_refused(self):
        run, part = self.make_run({}), "model-00001-of-00001.safetensors"
        index = run / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": dict.fromkeys(read_tensors(WHOLE), part)}))
        self.reshard("inspect", run)
        shutil.copy(WHOLE / "model.safetensors", run / part)
        self.assert_refused(run, mentions="two saves")
        self.reshard("verify", index, WHOLE)
        self.assertIn("only a part", self.reshard("inspect", run / part, status=BAD_INPUT).stderr)

    def test_every_command_says_what_it_read(self):
        run = self.make_run({"dist_ckpt": DCP})
        wanted = {"folder": str(run / "dist_ckpt"), "format": "dcp"}
        for words in ("inspect", run), ("sync", run, "--to", "hf"), ("verify", run, WHOLE):
            found = self.json_of(*words)
            self.assertLessEqual(wanted.items(), found.get("first", found).items())
            self.assertRegex(self.reshard(*words).stdout, r"run/dist_ckpt\W+(format +)?dcp")
        self.assertIn(f"base model {WHOLE} (safetensors)", self.convert(run, "--like", WHOLE).stdout)
