"""An error in a file names the family, the field and what to do."""

from family_files import HEADER, FamilyTest, ours, with_entries

FIRST = "blocks.model[1]"
TENSOR = {"hub": "t", "shape": [4, 6], "megatron": True}


def tensor(**fields):
    return with_entries(TENSOR | fields)


def view(text, **fields):
    return with_entries({"hub": "t", "shape": [4, 6]}, {"megatron": "m", "view": text} | fields)


def width(text, **others):
    return ours(let={"width": text} | others)


def fused(*names):
    return ours(vllm={"use": [{"parameter": "p", "of": list(names)}]})


class ErrorTest(FamilyTest):
    def assert_each_refused(self, cases, **options):
        for file, field, cause in cases:
            with self.subTest(cause):
                error = self.refusal(file, **options)
                for part in "family 'ours'", field, cause:
                    self.assertIn(part, error)
                self.assertLess(len(error), 1500)

    def test_fields(self):
        self.assert_each_refused(
            [
                (ours(lets={}), "'lets'", "the fields are format, version, model_type"),
                (ours(like="lama"), "like 'lama'", "the families before it are deepseek_v3, "),
                (ours(like="ours"), "like 'ours'", "the families before it are"),
                (HEADER | {"model_type": "ours"}, "'architecture'", "or else 'like'"),
                (ours(include=["mixtures"]), "includes 'mixtures'", "the libraries before it are common, "),
                (ours(include=["mixture"] * 2), "'include'", "each once"),
                (ours(let=[]), "let", "it must be an object"),
                (ours(let={"widht": 3}), "let", "nothing uses 'widht'; correct its spelling"),
                (ours(let={"weight": 3}), "let", "nothing uses 'weight'"),
                (ours(blocks={"atention": []}), "blocks.atention", "correct its spelling"),
                (ours(blocks={"mlp": {}}), "blocks.mlp", "it must be a list of entries"),
                (ours(vllm={"let": {"tie": False}}), "vllm.let", "nothing uses 'tie'"),
                (with_entries({"use": "mpl"}), FIRST, "there is no block 'mpl'; the blocks of ours are attention, "),
                (with_entries({"megatron": "m"}), FIRST, "must have one of the fields hub, view"),
                (with_entries({"hub": "t"}), FIRST, "it has 'hub', so it needs 'shape'"),
                (with_entries({"for": "i", "use": []}), FIRST, "'for' and 'count' go together"),
                (with_entries({"for": "expert", "count": 1, "use": []}), FIRST, "within a group that counts 'layer'"),
                (with_entries({"parameter": "p"}), FIRST, "belongs under vllm or sglang"),
                (with_entries(TENSOR, TENSOR), "tensor t twice", "give each its own name"),
                (ours(blocks={"model": []}), "blocks.model", "must give a tensor"),
                (tensor(tp=2), FIRST, "'tp' must be the number of an axis, below 2"),
                (tensor(fp8="yes"), FIRST, "'fp8' must be true or false"),
                (tensor(shape=[1.5]), FIRST + ".shape", "it must be an expression in a string, a whole number"),
                (tensor(bias=True), FIRST, "a name that ends in .*"),
                (tensor(tp=0, heads=3), FIRST, "correct 'heads' or 'tp'"),
                (tensor(hub="t "), FIRST + ".hub", "a name must be 1 to 256 letters"),
            ]
        )

    def test_expressions(self):
        self.assert_each_refused(
            [
                (width("2 *"), "let.width", "expected a name, a number or a string in single quotes at column 4"),
                (width("8 / 2"), "let.width", "expected '//'"),
                (width("1 if True else 2"), "let.width", "write null, true and false as JSON does"),
                (width("abs(2)"), "let.width", "the functions are first, len, "),
                (width("min(2)"), "let.width", "min takes at least 2 arguments"),
                (width("2 * hiden_size"), "let.width", "'hiden_size' is missing, and must be a whole number"),
                (width("8 // mlp_ratio", mlp_ratio=0), "let.width", "'mlp_ratio' is 0, and must be between 1 and"),
                (width("[1, 2][2]"), "let.width", "must be long enough for the index 2"),
                (width("'wide'"), "blocks.mlp[0].shape", "'width' is 'wide', and must be a whole number"),
                (ours(let={"o_bias": "'false'"}), ".bias", "'o_bias' is 'false', and must be true or false"),
                (ours(config="text_config"), "config", "'text_config' is missing, and must be an object"),
            ]
        )

    def test_views(self):
        field = "blocks.model[2].view"
        self.assert_each_refused(
            [
                (view("'u'"), field, "no entry has that in 'hub'; correct the name"),
                (view("3"), field, "must be a view, or a tensor's name in quotes"),
                (view("split('t', [1, 2])"), field, "do not add up to axis 0 of the shape [4, 6]"),
                (view("join('t', 't', groups=3)"), field, "a size of 4 cannot be cut into 3 equal parts"),
                (view("join('t', dim=1)"), field, "which are axis and groups"),
                (view("select('t', 4)"), field, "is not within axis 0 of the shape [4, 6]"),
                (view("'t'", tp=2), field, "'tp' must be an axis of the shape [4, 6]"),
                (view("['t', transpose('t')]"), field, "only the rows of a list's views may differ"),
                (view("['t']", segments=["a", "b"]), field, "it has 1 views, and 2 names in 'segments'"),
            ]
        )

    def test_fusions(self):
        self.assert_each_refused(
            [
                (fused("mlp.gate_proj.weight", "mlp.down_proj.weight"), "vllm.use[0]", "cannot be fused; correct 'of'"),
                (fused("shared", "experts.#.up"), "vllm.use[0]", "that have no # must come last"),
            ],
            to="vllm",
            attention_bias=False,
        )

    def test_limits(self):
        def repeated(count, *entries):
            return {"for": "i", "count": count, "use": list(entries)}

        def doubling(first, step):
            return {"n0": first} | {f"n{i + 1}": step.format(f"n{i}") for i in range(40)}

        chain = {f"b{i}": [{"use": f"b{i + 1}"}] for i in range(40)} | {"b40": []}
        slow = {"require": "i >= 0 and len(n15) > 0", "else": ""}
        long_list = {name: text for name, text in doubling("[0]", "{0} + {0}").items() if int(name[1:]) <= 15}
        self.assert_each_refused(
            [
                (width("other", other="width"), "let.", "defined by each other"),
                (with_entries({"use": "model"}), FIRST, "the block 'model' uses itself"),
                (with_entries({"use": "b0"}, blocks=chain), "blocks.b", "groups are nested more than 32 deep"),
                (width("(" * 40 + "1" + ")" * 40), "let.width", "nested more than 32 deep; name its parts in 'let'"),
                (width("1" + " " * 1000), "let.width", "the limit is 1000; name its parts in 'let'"),
                (width("n40", **doubling(3, "{0} * {0}")), "let.n6", "a number that is too large"),
                (width("len(n40)", **doubling("'a'", "{0} + {0}")), "let.n17", "the limit is 65536"),
                (width(2**31), "blocks.mlp[0].shape", "must be between 1 and 2147483647"),
                (tensor(shape=[2**30] * 3), FIRST, "too large"),
                (tensor(shape=[1] * 9), FIRST, "the limit is 8"),
                (tensor(hub="t" * 300), FIRST + ".hub", "1 to 256 letters"),
                (with_entries(repeated(2**31 - 1, TENSOR)), FIRST, "exceed the limit of 1048576 tensors"),
                (with_entries(repeated(10**6, slow), let=long_list), "let.n", "steps; check each 'count'"),
            ]
        )

    def test_files(self):
        many = [{"model_type": f"m{number}", "like": "llama"} for number in range(1001)]
        for file, cause in (
            (" " * 2**20 + "{}", "the limit for such a file is 1048576"),
            ("[" * 100, "nested more than 64 levels deep"),
            (HEADER | {"families": []}, "a file of version 2 is one family"),
            (HEADER | {"version": 1, "families": many}, "more than 1000 families; list only those that you need"),
        ):
            with self.subTest(cause):
                self.assertRegex(self.refusal(file), f"RESHARD_FAMILIES: .*family0.json.*{cause}")
