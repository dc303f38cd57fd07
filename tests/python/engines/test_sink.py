"""Fused, tied, padded and repacked weights, derived state, and what is refused."""

import pytest
import torch

import reshard
from reshard._engines import ModelAdapter, TracedSink
from toy_engines import Tensors, Toy, cold_start, connected, random_tensors, state_of, update_twice

EVERY_WAY = pytest.mark.parametrize("settings", [{}, {"level": 2}, {"check": True}], ids=["3", "2", "checked"])


def by_name(model, name, tensor):
    if hasattr(model, name):
        model.get_submodule(name).weight.data.copy_(tensor)


def fusing(model, name, tensor):
    if name in ("gate", "up"):
        model.fused.weight.data.chunk(2)[name == "up"].copy_(tensor)
    else:
        by_name(model, name, tensor)


def refusal(model, tensors, engine=ModelAdapter, **settings):
    before = state_of(model)
    with (
        connected(TracedSink(engine(model), **settings), tensors) as sender,
        pytest.raises(reshard.InputError) as error,
    ):
        sender.send(1)
    assert state_of(model) == before
    return str(error.value)


def test_a_fallback_takes_along_what_shares_its_parameter():
    def load(model, name, tensor):
        fusing(model, name, tensor * 2 if name == "up" else tensor)

    sink = update_twice(Toy(load, fused=(4, 3), norm=(3,)), random_tensors(gate=(2, 3), norm=(3,), up=(2, 3)))
    assert sink.fallback_reasons() == {
        "gate": "the loader computes with it (mul)",
        "up": "the loader computes with it (mul)",
    }


@EVERY_WAY
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_would_overflow_in_the_loader_is_named(dtype, settings):
    tensors = {"w": torch.tensor([1.0, 1e5, 2.0], dtype=dtype)}
    with (
        connected(TracedSink(ModelAdapter(Toy(by_name, w=(3,)).half()), **settings), tensors) as sender,
        pytest.raises(reshard.InputError, match=r"w\[1\] is too large for F16"),
    ):
        sender.send(1)


@EVERY_WAY
def test_so_is_one_that_the_loader_computes_with(settings):
    model = Toy(lambda model, name, tensor: by_name(model, name, tensor + 1), w=(3,)).half()
    with (
        connected(TracedSink(ModelAdapter(model), **settings), {"w": torch.tensor([1.0, 1e5, 2.0])}) as sender,
        pytest.raises(reshard.InputError, match="w has the value 100000"),
    ):
        sender.send(1)


class Caching(Toy):
    """Holds `q` until `kv` comes in the same call, and drops it if that does not."""

    def load_weights(self, weights):
        held = {}
        for name, tensor in weights:
            held[name] = tensor
            by_name(self, name, tensor)
            if name in ("q", "kv") and {"q", "kv"} <= held.keys():
                self.load(self, held["q"], held["kv"])


class Draining(Caching):
    def load_weights(self, weights):
        super().load_weights(list(weights))


@EVERY_WAY
@pytest.mark.parametrize("kind", [Caching, Draining])
@pytest.mark.parametrize("scale", [None, 2])
def test_tensors_that_the_loader_holds_on_to(kind, scale, settings):
    def fuse(model, q, kv):
        model.fused.weight.data.copy_(torch.cat([q, kv * scale if scale else kv]))

    tensors = random_tensors(q=(20, 3), norm=(30,), kv=(10, 3), last=(30,))
    sink = update_twice(kind(fuse, fused=(30, 3), norm=(30,), last=(30,)), tensors, **settings)
    assert list(sink.fallback_reasons()) == (["q", "kv"] if scale and "level" not in settings else [])


def test_held_tensors_that_go_to_different_parameters_fall_back_together():
    def store(model, q, kv):
        model.a.weight.data.copy_(q)
        model.b.weight.data.copy_(-kv)

    sink = update_twice(Caching(store, a=(30,), b=(30,), norm=(30,)), random_tensors(q=(30,), norm=(30,), kv=(30,)))
    assert sink.fallback_reasons() == {
        "q": "the loader needs it together with kv",
        "kv": "the loader computes with it (neg)",
    }


@EVERY_WAY
@pytest.mark.parametrize("how", ["filled", "declared", "left"])
def test_padding_is_written_again(how, settings):
    def load(model, name, tensor):
        model.w.weight[:4] = tensor
        if how == "filled":
            model.w.weight[4:] = 0

    class Declaring(ModelAdapter):
        def is_padded(self, parameter):
            return how == "declared"

    sink = update_twice(Toy(load, w=(5, 3)), random_tensors(w=(4, 3)), engine=Declaring, **settings)
    partly = how == "left" and "level" not in settings
    assert sink.fallback_reasons() == ({"w": "the loader writes only part of w.weight"} if partly else {})


@EVERY_WAY
def test_a_rank_may_hold_only_zeros_of_a_tensor(settings):
    def load(model, name, tensor):
        by_name(model, name, tensor)
        model.bias.weight.copy_(torch.zeros_like(tensor))

    update_twice(Toy(load, w=(3,), bias=(3,)), random_tensors(w=(3,)), **settings)


@EVERY_WAY
@pytest.mark.parametrize("shared", [True, False])
def test_a_tied_head(shared, settings):
    model = Toy(by_name, embed=(4, 3), head=(4, 3))
    if shared:
        model.head.weight = model.embed.weight
    update_twice(model, random_tensors(embed=(4, 3)), aliases={"head": "embed"}, **settings)


@EVERY_WAY
def test_a_loader_that_rebinds_a_parameter_keeps_its_address(settings):
    def load(model, name, tensor):
        model.get_submodule(name).weight.data = tensor

    sink = update_twice(Toy(load, a=(30,), b=(30,)), random_tensors(a=(30,), b=(30,)), **settings)
    assert list(sink.fallback_reasons()) == ([] if "level" in settings else ["a", "b"])


def swap_halves(layer):
    layer.weight.data.copy_(torch.cat(layer.weight.data.chunk(2)[::-1]))


def transpose(layer):
    layer.weight = torch.nn.Parameter(layer.weight.data.t(), requires_grad=False)


def quantise(layer):
    scale = layer.weight.abs().max() / 448
    layer.weight.data = (layer.weight / scale).to(torch.float8_e4m3fn)
    layer.scale = torch.nn.Parameter(scale, requires_grad=False)


def pack_away(layer):
    layer.packed = layer.weight.data.flip(0)
    layer.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)


def repacking(process, most_open=None):
    class Repacking(ModelAdapter):
        def as_loaded(self, module):
            return {"weight": torch.nn.Parameter(torch.empty(4, 6, device="meta"))} if self.repacks(module) else {}

        def repacks(self, module):
            return module is not self.model

        def repack(self, module):
            if most_open is not None:
                most_open.append(sum(layer.weight.dtype == torch.float32 for layer in self.model.children()))
            process(module)

    return Repacking


@EVERY_WAY
@pytest.mark.parametrize("process", [swap_halves, transpose, quantise, pack_away])
@pytest.mark.parametrize("falls_back", [False, True])
def test_repacked_layers(process, falls_back, settings):
    def load(model, name, tensor):
        fusing(model, name, -tensor if falls_back and name == "up" else tensor)

    tensors = random_tensors(gate=(2, 6), down=(4, 6), up=(2, 6))
    sink = update_twice(Toy(load, fused=(4, 6), down=(4, 6)), tensors, engine=repacking(process), **settings)
    assert list(sink.fallback_reasons()) == (["gate", "up"] if falls_back and "level" not in settings else [])


@EVERY_WAY
def test_one_layer_at_a_time_is_unpacked(settings):
    shapes = dict.fromkeys("abcde", (4, 6))
    tensors, counts = random_tensors(**shapes), []
    model = cold_start(Toy(by_name, **shapes), tensors, repacking(quantise))
    with connected(TracedSink(repacking(quantise, counts)(model), **settings), tensors) as sender:
        sender.send(1)
    assert counts == [1] * 5


def test_a_repacking_that_does_not_fit_fails_and_the_next_update_repairs_it():
    tensors, built = random_tensors(w=(4, 6)), Toy(by_name, w=(4, 6))
    processes = [transpose, quantise]
    model = cold_start(built, tensors, repacking(quantise))
    sink = TracedSink(repacking(lambda layer: processes.pop(0)(layer))(model))
    with connected(sink, tensors) as sender:
        with pytest.raises(reshard.InputError, match=r"w\.weight cannot stay at its address"):
            sender.send(1)
        assert not sink.has_weights()
        tensors["w"].normal_()
        sender.send(2)
    assert sink.has_weights()
    assert state_of(model) == state_of(cold_start(built, tensors, repacking(quantise)))


def test_what_the_engine_rebinds_between_updates_is_followed():
    class Swapping(ModelAdapter):
        def repacks(self, module):
            return module is not self.model

        def repack(self, module):
            module.weight = torch.nn.Parameter(module.weight.flip(0), requires_grad=False)

    model, tensors = Toy(by_name, w=(4,)), random_tensors(w=(4,))
    with connected(TracedSink(Swapping(model)), tensors) as sender:
        sender.send(1)
        model.w.weight.data = moved = torch.zeros(4)
        sender.send(2)
        assert torch.equal(moved, tensors["w"].flip(0)) and model.w.weight.data_ptr() == moved.data_ptr()
        model.w.weight = torch.nn.Parameter(torch.zeros(4))
        with pytest.raises(reshard.InputError, match=r"replaced w\.weight"):
            sender.send(3)


def test_a_subset_leaves_other_repacked_layers_alone_and_may_not_split_one():
    tensors, built = random_tensors(gate=(2, 6), up=(2, 6), down=(4, 6)), Toy(fusing, fused=(4, 6), down=(4, 6))
    engine = repacking(swap_halves)
    model = cold_start(built, tensors, engine)
    tensors["down"].normal_()
    with connected(TracedSink(engine(model)), tensors, only=["down"]) as sender:
        sender.send(1)
    assert state_of(model) == state_of(cold_start(built, tensors, engine))
    with (
        connected(TracedSink(engine(model)), tensors, only=["up"]) as sender,
        pytest.raises(reshard.InputError, match="repacks fused, so an update cannot leave out gate"),
    ):
        sender.send(1)


@pytest.mark.parametrize("level", [2, 3])
def test_what_does_not_match_is_refused_before_any_write(level):
    def refused(**shapes):
        return refusal(Toy(fusing, fused=(4, 3), norm=(3,)), random_tensors(**shapes), level=level)

    assert "loaded into norm.weight" in refused(gate=(2, 3), up=(2, 3))
    assert "loaded into fused.weight[2:4, 0:3]" in refused(gate=(2, 3), norm=(3,))
    assert "no place for it: v_head" in refused(gate=(2, 3), up=(2, 3), norm=(3,), v_head=(3,))
    assert "rejects up of shape [3, 3]" in refused(gate=(2, 3), up=(3, 3), norm=(3,))


def test_a_missing_expert_is_not_taken_for_padding():
    class Padding(ModelAdapter):
        def is_padded(self, parameter):
            return True

    model = Toy(lambda model, name, tensor: model.w.weight[int(name[1]), :3].copy_(tensor), w=(3, 4, 2))
    assert "part of w.weight[1]" in refusal(model, random_tensors(e0=(3, 2), e2=(3, 2)), Padding)


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("held", [torch.ones(6), torch.zeros(6)], ids=["loaded", "dropped"])
def test_a_small_hole_is_not_taken_for_padding(held, level):
    model = Toy(lambda model, name, tensor: model.qkv.weight[:4].copy_(tensor), qkv=held)
    assert "loaded into qkv.weight[4:6]" in refusal(model, random_tensors(q=(4,)), level=level)


@pytest.mark.parametrize("level", [2, 3])
def test_the_loaders_own_check_of_a_shape_comes_before_any_write(level):
    def load(model, name, tensor):
        assert tensor.shape == (3,), "not that shape"
        by_name(model, name, tensor)

    message = refusal(Toy(load, a=(3,), b=(3,)), random_tensors(a=(3,), b=(4,)), level=level)
    assert "rejects b of shape [4]: AssertionError: not that shape" in message


@EVERY_WAY
@pytest.mark.parametrize("shape", [(5, 3), (4, 4)])
def test_a_tensor_that_the_loader_would_cut_is_refused(shape, settings):
    model = Toy(lambda model, name, tensor: by_name(model, name, tensor[:4, :3]), a=(4, 3), big=(4, 3), c=(4, 3))
    assert "big" in refusal(model, random_tensors(a=(4, 3), big=shape, c=(4, 3)), **settings)


def test_an_optional_parameter_keeps_its_value_through_sleep():
    class Lenient(ModelAdapter):
        def is_optional(self, name):
            return name == "scale.weight"

    model, tensors = Toy(by_name, w=(3,), scale=torch.ones(1)), random_tensors(w=(3,))
    with connected(TracedSink(Lenient(model)), tensors) as sender:
        sender.connect()
        model.scale.weight.data.zero_()
        sender.send(1)
    assert model.scale.weight.item() == 1 and torch.equal(model.w.weight, tensors["w"])


def test_a_missing_tensor_cannot_hide_behind_one_that_was_not_seen_loading():
    def load(model, name, tensor):
        by_name(model, name, torch.tensor(tensor.tolist()))

    with (
        connected(TracedSink(ModelAdapter(Toy(load, a=(3,), b=(3,)))), random_tensors(a=(3,))) as sender,
        pytest.raises(reshard.InputError, match=r"leave b\.weight unwritten"),
    ):
        sender.send(1)


@pytest.mark.parametrize("loss", ["dummy", "sleep"])
def test_a_model_with_no_weights_takes_no_subset_on_any_connection(loss):
    class Starting(ModelAdapter):
        def is_loaded(self):
            return loss != "dummy"

    def send(**options):
        with connected(TracedSink(Starting(model)), tensors, **options) as sender:
            sender.send(1)

    model, tensors = Toy(by_name, a=(300,), b=(3,)), random_tensors(a=(300,), b=(3,))
    if loss == "sleep":
        send()
        model.a.weight.data.zero_()
    with pytest.raises(reshard.InputError, match="only"):
        send(only=["b"])
    send()
    tensors["b"].normal_()
    send(only=["b"])
    assert torch.equal(model.b.weight, tensors["b"])


def without_weights(engine):
    return type("Dummy", (engine,), {"is_loaded": lambda _: False})


@EVERY_WAY
@pytest.mark.parametrize("drains", [False, True])
def test_only_may_leave_out_what_the_engine_does_not_hold(drains, settings):
    class Strict(Toy):
        def load_weights(self, weights):
            for name, tensor in list(weights) if drains else weights:
                if name != "mtp":
                    self.get_submodule(name).weight.data.copy_(tensor)

    def send(*only):
        with connected(sink, tensors, only=only) as sender:
            sender.send(1)

    built, engine = Strict(None, a=(4, 6), b=(4, 6)), repacking(quantise)
    tensors = random_tensors(value=(3,), a=(4, 6), mtp=(3,), reward=(3,), b=(4, 6))
    model = cold_start(built, random_tensors(a=(4, 6), b=(4, 6)), engine)
    sink = TracedSink(without_weights(engine)(model), **settings)
    with pytest.raises(reshard.InputError, match="loader rejects"):
        send("a", "b", "value")
    send("a", "b")
    assert sink.has_weights() and not sink.fallback_reasons()
    assert state_of(model) == state_of(cold_start(built, {name: tensors[name] for name in "ab"}, engine))


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("process", [swap_halves, quantise])
def test_leaving_out_a_repacked_layer_is_partial(process, level):
    def send(**options):
        with connected(TracedSink(without_weights(engine)(model), level=level), tensors, **options) as sender:
            sender.send(1)

    def load(model, name, tensor):  # Repacking moves weights to where the padding was.
        by_name(model, name, torch.nn.functional.pad(tensor, (0, 0, 0, 1)))

    tensors, built, engine = random_tensors(a=(3, 6), b=(3, 6)), Toy(load, a=(4, 6), b=(4, 6)), repacking(process)
    model = cold_start(built, tensors, engine)
    with pytest.raises(reshard.InputError, match="has no weights"):
        send(only=["a"])
    send()
    tensors["a"].normal_()
    send(only=["a"])
    assert state_of(model) == state_of(cold_start(built, tensors, engine))


def test_a_subset_does_not_write_the_zeros_of_a_repacked_layer_that_it_leaves_out():
    def load(model, name, tensor):
        by_name(model, name, tensor if name == "a" else torch.zeros_like(tensor))

    tensors, built = random_tensors(a=(4, 6), b=(4, 6)), Toy(load, a=(4, 6), b=(4, 6))
    engine = repacking(lambda layer: layer.weight.data.add_(1))
    model = cold_start(built, tensors, engine)
    with connected(TracedSink(engine(model)), tensors, only=["a"]) as sender:
        sender.send(1)
    assert state_of(model) == state_of(cold_start(built, tensors, engine))


def test_an_audit_skips_just_the_weights_that_post_processing_changes():
    def process(layer):
        if layer is model.packed:
            swap_halves(layer)

    model, tensors = Toy(by_name, packed=(4, 6), plain=(4, 6)), random_tensors(packed=(4, 6), plain=(4, 6))
    tensors["packed"].zero_()  # So the first update does not show it.
    with (
        reshard.Sender(Tensors(tensors), "127.0.0.1:0") as sender,
        reshard.Receiver(TracedSink(repacking(process)(model)), sender.address) as receiver,
    ):
        sender.send(1)
        assert list(receiver.audit().skipped) == []
        tensors["packed"].normal_()
        sender.send(2)
        assert list(receiver.audit().skipped) == ["packed.weight"]
        model.plain.weight.data[1, 2] += 1
        with pytest.raises(reshard.SystemError, match="plain"):
            receiver.audit()


@pytest.mark.parametrize("change", ["untied", "replaced", "added"])
def test_a_model_that_has_changed_since_connecting_is_refused(change):
    model = Toy(by_name, embed=(4, 3), head=(4, 3))
    model.head.weight = model.embed.weight
    with connected(TracedSink(ModelAdapter(model)), random_tensors(embed=(4, 3)), {"head": "embed"}) as sender:
        sender.send(1)
        if change == "untied":
            model.head.weight = torch.nn.Parameter(model.head.weight.clone())
        elif change == "replaced":
            model.embed = torch.nn.Embedding(4, 3)
        else:
            model.embed.bias = torch.nn.Parameter(torch.zeros(4))
        with pytest.raises(reshard.InputError, match=r"replaced embed\.weight|added embed\.bias"):
            sender.send(2)


@EVERY_WAY
def test_unused_tensors_can_be_skipped_and_missing_ones_cannot(settings, caplog):
    built, engine = Toy(by_name, a=(4, 6), b=(4, 6)), repacking(quantise)
    tensors = random_tensors(value=(3,), a=(4, 6), mtp=(3,), b=(4, 6))
    model = cold_start(built, random_tensors(a=(4, 6), b=(4, 6)), engine)
    sink = TracedSink(without_weights(engine)(model), **settings)
    with connected(sink, tensors, skip_unused=True) as sender:
        sender.send(1)
    assert sink.has_weights() and state_of(model) == state_of(cold_start(built, tensors, engine))
    assert caplog.messages == ["The engine has no place for value and 1 more, so updates leave that out"]

    tensors["misnamed"] = tensors.pop("b")
    with connected(sink, tensors, skip_unused=True) as sender, pytest.raises(reshard.InputError, match=r"b\.weight"):
        sender.send(2)


def test_a_module_that_skips_unused_tensors_still_needs_all_its_own():
    model = Toy(None, a=(3,), b=(3,))
    tensors = {"a.weight": torch.ones(3), "value.weight": torch.ones(3)}
    with connected(model, tensors, skip_unused=True) as sender, pytest.raises(reshard.InputError, match=r"b\.weight"):
        sender.send(1)
    with connected(model, tensors | {"b.weight": torch.ones(3)}, skip_unused=True) as sender:
        sender.send(1)
    assert model.a.weight.all() and model.b.weight.all()


@pytest.mark.parametrize("extra", ["layers.0.q_norm.weight", "norm.bias", "lm_head.weight", "text.lm_head.weight"])
def test_an_unused_tensor_that_would_change_the_output_is_never_skipped(extra):
    model = torch.nn.ModuleDict(dict(layers=torch.nn.ModuleList([torch.nn.RMSNorm(3)]), norm=torch.nn.RMSNorm(3)))
    tensors = dict.fromkeys([*model.state_dict(), "layers.1.weight"], torch.zeros(3))
    with (
        connected(model, tensors | {extra: torch.zeros(3)}, skip_unused=True) as sender,
        pytest.raises(reshard.InputError, match=f"no place for it: .*{extra}"),
    ):
        sender.send(1)
    with connected(model, tensors, skip_unused=True) as sender:
        sender.send(1)
    assert not model.norm.weight.any()


def test_a_head_under_any_name_is_never_skipped():
    model = torch.nn.ModuleDict(dict(embed_in=torch.nn.Embedding(5, 3)))
    tensors = dict.fromkeys(["embed_in.weight", "layers.9.shared_head.weight"], torch.zeros(5, 3))
    with (
        connected(model, tensors | {"embed_out.weight": torch.ones(5, 3)}, skip_unused=True) as sender,
        pytest.raises(reshard.InputError, match=r"no place for it: .*embed_out\.weight"),
    ):
        sender.send(1)
    with connected(model, tensors | {"value.weight": torch.ones(1, 3)}, skip_unused=True) as sender:
        sender.send(1)
    assert not model.embed_in.weight.any()
