"""Which weights a folder stands for, and that each command says so."""

import json
import shutil

from support import BAD_INPUT, CHECKPOINTS, MODELS, ProgramTest, read_tensors

FSDP, DCP, WHOLE = CHECKPOINTS / "mixtral--fsdp2-s3", CHECKPOINTS / "mixtral--dcp-s3", MODELS / "mixtral"


class ChoiceTest(ProgramTest):
    def make_run(self, saves):
        """A folder with other weights at its top, and `saves` below."""
        shutil.rmtree(self.scratch / "run", ignore_errors=True)
        norm = read_tensors(WHOLE)["model.norm.weight"]
        run = self.make_variant("run", "mixtral", {"model.norm.weight": norm._replace(data=bytes(len(norm.data)))})
        for place, save in saves.items():
            shutil.copytree(save, run / place)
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
        ):
            with self.subTest(saves):
                run = self.make_run(saves)
                self.assert_refused(run, mentions=min(saves).removesuffix("/actor"))
                found = self.json_of("inspect", run / "model.safetensors")
                self.assertEqual((found["folder"], found["format"]), (str(run), "safetensors"))

    def test_what_was_made_from_a_model_does_not_get_in_its_way(self):
        run = self.make_run({"merged": WHOLE, "shards": CHECKPOINTS / "mixtral--vllm-tp2", "optimizer_0": DCP})
        self.assertEqual(self.json_of("inspect", run)["folder"], str(run))

    def test_folders_that_are_no_later_save_do_not_get_in_the_way(self):
        run = self.make_run({"original": WHOLE, "onnx": WHOLE})
        for name in "global_step500", "final_results":
            (run / name).mkdir()
            (run / name / "notes.txt").write_text("no weights")
        self.assert_refused(run, mentions="global_step500")
        step = run.rename(self.scratch / "checkpoint-500")
        self.assertEqual(self.json_of("inspect", step)["folder"], str(step))

    def test_a_trainers_files_do_not_win_over_a_save_below_them(self):
        run = shutil.copytree(DCP, self.scratch / "start")
        shutil.copytree(DCP, run / "critic")
        self.assertEqual(self.json_of("inspect", run)["folder"], str(run))
        shutil.copytree(WHOLE, run / "checkpoint-500")
        self.assert_refused(run, mentions="checkpoint-500")

    def test_two_trainers_saves_or_a_tracker_that_names_the_start_are_refused(self):
        run = shutil.copytree(DCP, self.scratch / "both")
        shutil.copytree(DCP, run / "iter_0000009")
        self.assert_refused(run, mentions="iter_0000009")
        run = self.make_run({"release": DCP, "iter_0000009": DCP})
        (run / "latest_checkpointed_iteration.txt").write_text("release")
        self.assert_refused(run, mentions="says release.*iter_0000009")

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
