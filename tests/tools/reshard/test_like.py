"""`convert --like BASE`: a merge that is ready to publish."""

from support import CHECKPOINTS, MODELS, ProgramTest, Tensor, floats, read_config, read_files, read_tensors, widened

# Its router bias is F32 among BF16 tensors, so no single type would do.
MODEL = "deepseek_v3"
WEIGHTS = read_tensors(MODELS / MODEL)
WITHOUT_MTP, WITH_MTP = MODELS / "deepseek_v3_lite", CHECKPOINTS / "mtp--safetensors"


class LikeTest(ProgramTest):
    def setUp(self):
        super().setUp()
        master = {name: widened(tensor) for name, tensor in WEIGHTS.items()}
        self.trained = self.make_variant("trained", MODEL, master, {"use_cache": False})

    def test_types_config_and_small_files_are_the_bases(self):
        base = self.make_variant(
            "base", MODEL, {name: t._replace(data=bytes(len(t.data))) for name, t in WEIGHTS.items()}
        )
        (base / "additional_chat_templates").mkdir()
        for name in (
            "tokenizer.json",
            "preprocessor_config.json",
            "generation_config.json",
            "chat_template.jinja",
            "additional_chat_templates/tools.jinja",
        ):
            (base / name).write_text(f"the base's {name}")
        (self.trained / "trainer_state.json").write_text("{}")

        self.convert(self.trained, "--like", base)
        self.assert_same(read_tensors(self.out), WEIGHTS)
        weights_aside = {"model.safetensors": None}
        self.assert_same(read_files(self.out) | weights_aside, read_files(base) | weights_aside)

    def test_the_checkpoint_needs_no_config_of_its_own(self):
        (self.trained / "config.json").unlink()
        self.convert(self.trained, "--like", MODELS / MODEL)
        self.assert_same(read_tensors(self.out), WEIGHTS)

    def test_dtype_overrides_the_bases_types(self):
        self.convert(self.trained, "--like", MODELS / MODEL, "--dtype", "fp32")
        self.assert_same(read_tensors(self.out), read_tensors(self.trained))
        self.assertNotIn("bfloat16", (self.out / "config.json").read_text())

    def test_dropped_tensors_need_a_decision(self):
        self.assert_refused(WITHOUT_MTP, "--like", WITH_MTP, mentions="lacks 30 .*eh_proj.*--dropped")

    def test_dropped_tensors_are_copied_or_omitted_and_listed(self):
        dropped = sorted(read_tensors(WITH_MTP).keys() - read_tensors(WITHOUT_MTP).keys())
        for choice, verb, result in (
            ("copy", "copied from the base model", WITH_MTP),
            ("omit", "omitted", WITHOUT_MTP),
        ):
            printed = self.convert(WITHOUT_MTP, "--like", WITH_MTP, "--dropped", choice, "--overwrite").stdout
            self.assertEqual(printed.splitlines()[2:-1], [f"{verb} {name}" for name in dropped])
            self.assert_same(read_tensors(self.out), read_tensors(result))

    def test_dropped_tensors_join_a_sharded_checkpoint(self):
        base = self.make_variant("base", "mixtral", {"visual.proj": floats(5)})
        self.convert(CHECKPOINTS / "mixtral--fsdp2-s3", "--like", base, "--dropped", "copy")
        self.assert_same(read_tensors(self.out), read_tensors(base))

    def test_a_tensor_that_the_model_needs_cannot_be_omitted(self):
        trained = self.make_variant("short", MODEL, {"model.norm.weight": None})
        self.assert_refused(trained, "--like", MODELS / MODEL, "--dropped", "omit", mentions="model.norm.weight")

    def test_a_tensor_that_the_base_lacks_is_refused(self):
        critic = self.make_variant("critic", MODEL, {"v_head.bias": floats(1)})
        self.assert_refused(critic, "--like", MODELS / MODEL, mentions="v_head.bias; to keep it, leave out --like")

    def test_trained_weights_under_another_prefix_are_not_to_be_dropped(self):
        for index, (old, new) in enumerate([("model.", "model.text."), ("", "text."), ("policy.", "")]):
            ours, theirs = (
                {start + "a.weight": floats(value), start + "b.weight": floats(value, 2)}
                for start, value in ((old, 1), (new, 0))
            )
            trained = self.make_model(f"run{index}", ours)
            base = self.make_model(f"base{index}", theirs | {"tower.a.weight": floats(3)})
            self.assert_refused(trained, "--like", base, mentions=f"give --rename {old}={new}$")
        self.convert(trained, "--like", base, "--rename", f"{old}={new}", "--dropped", "omit")
        self.assertEqual(read_tensors(self.out)["a.weight"], floats(1))

    def test_nor_are_experts_in_an_unknown_form(self):
        trained = self.make_model("run", {"ffn.experts.w": floats(1)._replace(shape=[1, 1, 1])})
        base = self.make_model("base", {"ffn.experts.0.w": floats(1)._replace(shape=[1, 1])})
        self.assert_refused(trained, "--like", base, mentions="ffn.experts.w.*save_pretrained")

    def test_other_names_on_both_sides_are_shown(self):
        trained, base = self.make_model("run", {"a": floats(1)}), self.make_model("base", {"b": floats(1)})
        self.assert_refused(trained, "--like", base, mentions="has no a, and the checkpoint has no b; .*--rename")

    def test_the_base_says_which_tensors_are_in_fp8_and_how(self):
        self.convert(MODELS / "llama", "--dtype", "fp8-block", "--power-of-two-scales")
        name = "model.layers.1.mlp.down_proj.weight"
        tensors = read_tensors(self.out) | {name: read_tensors(MODELS / "llama")[name]}
        del tensors[f"{name}_scale_inv"]
        base = self.make_model("fp8", tensors, read_config(self.out))
        for words in ((), ("--dtype", "fp8-block", "--dropped", "omit")):
            done = self.convert(MODELS / "llama", "--like", base, "--overwrite", *words)
            self.assertEqual(done.stdout.splitlines()[2:-1], [])
            self.assert_same(read_tensors(self.out), tensors)
            described = read_config(self.out)["quantization_config"]
            self.assertIn(name.removesuffix(".weight"), described["ignored_layers"])
            self.assertEqual(described["scale_fmt"], "ue8m0")

    def test_a_base_in_mxfp4_needs_a_type(self):
        packed = {f"experts_{part}": Tensor("U8", [1], b"\1") for part in ("blocks", "scales")}
        base = self.make_model("base", packed, {"quantization_config": {"quant_method": "mxfp4"}})
        trained = self.make_model("plain", {"experts": floats(1, 2)})
        self.assert_refused(trained, "--like", base, mentions="experts in MXFP4.*--dtype")
        self.convert(trained, "--like", base, "--dtype", "fp32")
        self.assert_same(read_tensors(self.out), read_tensors(trained))

    def test_another_model_is_no_base(self):
        self.assert_refused(MODELS / "llama", "--like", MODELS / "qwen3", mentions="base model")

    def test_a_mask_of_bytes_is_no_sign_of_quantisation(self):
        base = self.make_model("base", {"w": floats(1), "mask": Tensor("U8", [2], b"\1\0")})
        self.convert(self.make_model("plain", {"w": floats(1)}), "--like", base, "--dropped", "copy")
        self.assert_same(read_tensors(self.out), read_tensors(base))

    def test_a_quantised_base_lends_neither_its_types_nor_its_scales(self):
        tensors = {
            "a.weight": Tensor("F8_E4M3", [2], b"\1\2"),
            "a.weight_scale_inv": floats(0.1),
            "a.input_scale": floats(1),
        }
        base = self.make_model("base", tensors, {"quantization_config": {"quant_method": "fp8"}})
        trained = self.make_model("plain", {"a.weight": floats(1, 2)})
        self.assert_refused(trained, "--like", base, "--dropped", "copy", "--dtype", "fp32", mentions="quantised")
        self.assert_refused(trained, "--like", base, "--dropped", "omit", mentions="F8_E4M3.*--dtype")
        self.convert(trained, "--like", base, "--dropped", "omit", "--dtype", "fp32")
        self.assertEqual(read_config(self.out), {"torch_dtype": "float32"})
