"""What a loader writes outside the parameters is never left stale, and checks and audits cover it."""

import types

import pytest
import torch

import reshard
from reshard._engines import ModelAdapter, TracedSink
from toy_engines import Tensors, Toy, cold_start, connected, random_tensors, state_of, update_twice

EVERY_WAY = pytest.mark.parametrize("settings", [{}, {"level": 2}, {"check": True}], ids=["3", "2", "checked"])

# Each makes `norm.gain` from the weight, as the loader of Gemma's norms does in SGLang.
DERIVATIONS = {
    "in place": lambda norm: norm.gain.copy_(norm.weight + 1),
    "as an output": lambda norm: torch.add(norm.weight, 1, out=norm.gain),
    "by a plain copy": lambda norm: norm.gain.copy_(norm.weight),
    "rebound": lambda norm: setattr(norm, "gain", norm.weight + 1),
    "its data rebound": lambda norm: setattr(norm.gain, "data", norm.weight + 1),
    "through a number": lambda norm: norm.gain.fill_(norm.weight.sum().item()),
}


def toy(derive, *, when="norm", only_if_real=False):
    class Deriving(Toy):
        def load_weights(self, weights):
            super().load_weights(weights)
            if when == "each call":
                derive(self.norm)

    def load(model, name, tensor):
        model.get_submodule(name).weight.data.copy_(tensor)
        if name == when and not (only_if_real and tensor.is_meta):
            derive(model.norm)

    model = Deriving(load, first=(30,), norm=(3000,), last=(40,))
    model.norm.register_buffer("gain", torch.ones(3000), persistent=False)
    return model, random_tensors(first=(30,), norm=(3000,), last=(40,))


@EVERY_WAY
@pytest.mark.parametrize("when", ["norm", "each call"])
@pytest.mark.parametrize("how", DERIVATIONS)
def test_the_sources_of_a_derived_tensor_go_through_the_loader(how, when, settings):
    sink = update_twice(*toy(DERIVATIONS[how], when=when), **settings)
    assert "level" in settings or "norm" in sink.fallback_reasons()
    assert "last" not in sink.fallback_reasons() or (how, when) == ("its data rebound", "each call")


@pytest.mark.parametrize(
    ("make", "keep", "read"),
    [
        (list, lambda held, value: held.__setitem__(slice(None), [value]), lambda held: held[0]),
        (dict, lambda held, value: held.update(gain=value), lambda held: held["gain"]),
        (types.SimpleNamespace, lambda held, value: setattr(held, "gain", value), lambda held: held.gain),
    ],
)
def test_a_derived_tensor_in_any_container_is_followed(make, keep, read):
    model, tensors = toy(lambda norm: keep(norm.held, norm.weight + 1))
    model.norm.held = make()
    with connected(TracedSink(ModelAdapter(model)), tensors) as sender:
        assert list(sender.send(1).fallbacks) == ["norm"]
    assert torch.equal(read(model.norm.held), tensors["norm"] + 1)


@pytest.mark.parametrize(("when", "fallback"), [("last", "last"), ("each call", "first")])
def test_a_constant_that_the_loader_writes_is_written_again(when, fallback):
    model, tensors = toy(lambda norm: norm.gain.fill_(2), when=when)
    with connected(TracedSink(ModelAdapter(model)), tensors) as sender:
        assert list(sender.send(1).fallbacks) == [fallback]
    assert (model.norm.gain == 2).all()


def test_a_tensor_that_is_kept_outside_the_parameters_falls_back():
    model = Toy(lambda model, name, tensor: (model.table if name == "table" else model.w.weight).copy_(tensor), w=(3,))
    model.table = torch.zeros(3)
    assert list(update_twice(model, random_tensors(w=(3,), table=(3,))).fallback_reasons()) == ["table"]


@EVERY_WAY
def test_each_call_of_the_loader_finds_a_repacked_layer_as_it_loaded_it(settings):
    class Halving(ModelAdapter):
        def as_loaded(self, module):
            if module is self.model.norm:
                return {"weight": torch.nn.Parameter(torch.empty(3000, device="meta"))}
            return super().as_loaded(module)

        def repacks(self, module):
            return module is self.model.norm

        def repack(self, module):
            module.weight = torch.nn.Parameter(module.weight.half(), requires_grad=False)

    model, tensors = toy(DERIVATIONS["in place"], when="each call")
    model.load = lambda model, name, tensor: model.get_submodule(name).weight.copy_(-tensor)
    update_twice(model, tensors, engine=Halving, **settings)


class Finishing(ModelAdapter):
    def finish(self):
        self.model.last.rebound = self.model.last.weight * 2


@EVERY_WAY
def test_what_the_engine_rebuilds_at_the_end_needs_no_loader(settings):
    assert update_twice(*toy(None, when=None), engine=Finishing, **settings).fallback_reasons() == {}


class Unknown(ModelAdapter):
    def is_known_release(self):
        return False


@pytest.mark.parametrize(("engine", "check"), [(ModelAdapter, True), (Unknown, False)])
@pytest.mark.parametrize("how", ["in place", "rebound", "its data rebound"])
def test_the_check_finds_a_derived_tensor_that_the_trace_missed(how, engine, check):
    model, tensors = toy(DERIVATIONS[how], only_if_real=True)
    with connected(TracedSink(engine(model), check=check), tensors) as sender:
        for version in 1, 2:  # A failed check is not forgotten.
            with pytest.raises(reshard.InputError, match=r"the check failed: in a sharded update, norm\.gain"):
                sender.send(version)


def test_the_check_finds_a_loader_that_treats_stand_ins_differently_whatever_the_weights_are():
    def load(model, name, tensor):
        model.get_submodule(name).weight.copy_(tensor if tensor.is_meta or name == "a" else tensor.t())

    tensors = {"a": torch.ones(3, 3), "b": torch.ones(3, 3)}
    with (
        connected(TracedSink(ModelAdapter(Toy(load, a=(3, 3), b=(3, 3))), check=True), tensors) as sender,
        pytest.raises(reshard.InputError, match=r"the check failed: in a sharded update, b\.weight got other bits"),
    ):
        sender.send(1)


def test_the_check_asks_for_no_more_and_runs_once():
    def described(check):
        offer = reshard.Offer({name: reshard.TensorInfo(tuple(one.shape), one.dtype) for name, one in tensors.items()})
        return TracedSink(ModelAdapter(model), check=check).describe(offer)

    calls = []
    model, tensors = toy(lambda norm: calls.append(norm.weight.is_meta))
    assert described(True) == described(False)
    calls.clear()
    with connected(TracedSink(ModelAdapter(model), check=True), tensors, only=["norm"]) as sender:
        assert [sender.send(version).checked for version in (1, 2)] == [True, False]
    assert calls == [True, False]
    assert torch.equal(model.norm.weight, tensors["norm"]) and not model.first.weight.any()


@pytest.mark.parametrize("damaged", ["norm.gain", "norm.weight", "last.rebound"])
@pytest.mark.parametrize("how", ["in place", "rebound"])
def test_an_audit_covers_derived_tensors_and_fallbacks(how, damaged):
    built, tensors = toy(DERIVATIONS[how])
    model = cold_start(built, tensors, Finishing)
    model.cache = torch.zeros(3)
    with (
        reshard.Sender(Tensors(tensors), "127.0.0.1:0") as sender,
        reshard.Receiver(TracedSink(Finishing(model)), sender.address) as receiver,
    ):
        for version in 1, 2:
            sender.send(version)
            model.cache += 1  # What the engine changes as it serves is not the audit's business.
            audit = receiver.audit()
            assert (audit.skipped, audit.bytes) == ((), 4 * (30 + 2 * 3000 + 2 * 40))
            tensors["norm"].normal_()
        module, attribute = damaged.split(".")
        data = getattr(model.get_submodule(module), attribute).data
        data[[4, 20]] = data[[20, 4]]
        with pytest.raises(reshard.SystemError, match=f"engine rank 0: {damaged} is not what"):
            receiver.audit()
        assert receiver.version is None
        del model.cache
        sender.send(3)
    assert state_of(model) == state_of(cold_start(built, tensors, Finishing))
