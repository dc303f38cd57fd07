"""Small engines whose loaders are written in the tests, and a way to update them through the real core."""

import contextlib
import copy

import torch

import reshard
from jobs import free_address
from reshard._engines import ModelAdapter, TracedSink


class Toy(torch.nn.Module):
    """Has a layer for each keyword, with a weight of that shape or like that tensor."""

    def __init__(self, load, **weights):
        super().__init__()
        self.load = load
        for name, weight in weights.items():
            layer = torch.nn.Module()
            data = weight.clone() if isinstance(weight, torch.Tensor) else torch.zeros(weight)
            layer.weight = torch.nn.Parameter(data, requires_grad=False)
            self.add_module(name, layer)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.load(self, name, tensor)


class Tensors(reshard.Source):
    def __init__(self, tensors, aliases=None):
        self.tensors, self._aliases = tensors, aliases or {}

    def describe(self):
        return [reshard.Buffer.holding(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()]

    def aliases(self):
        return self._aliases

    def acquire(self, version):
        return list(self.tensors.values())


def random_tensors(dtype=torch.float32, **shapes):
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def bits(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.detach().contiguous().view(-1).view(torch.uint8).tolist()


def tensors_of(model):
    return {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name, value in (module._parameters | module._buffers | vars(module)).items()
        if isinstance(value, torch.Tensor)
    }


def state_of(model):
    return {name: bits(tensor) for name, tensor in tensors_of(model).items()}


def cold_start(model, tensors, engine=ModelAdapter):
    """The oracle: a copy of the model as built, loaded and post-processed as an engine does when it starts."""
    model = copy.deepcopy(model)
    hooks = engine(model)
    model.load_weights((name, tensor.clone()) for name, tensor in tensors.items())
    for module in model.modules():
        if hooks.repacks(module):
            hooks.repack(module)
    hooks.finish()
    return model


def update_twice(built, tensors, *, engine=ModelAdapter, aliases=None, **settings):
    """Checks that a running model equals a cold start after each of two updates, at its old addresses."""

    def with_aliases():
        return tensors | {alias: tensors[name] for alias, name in (aliases or {}).items()}

    model = cold_start(built, with_aliases(), engine)
    places = {name: (tensor, tensor.data_ptr()) for name, tensor in tensors_of(model).items()}
    sink = TracedSink(engine(model), **settings)
    with connected(sink, tensors, aliases) as sender:
        before = state_of(model)
        sender.connect()
        assert state_of(model) == before
        for version in (1, 2):
            for tensor in tensors.values():
                tensor.copy_(torch.randn(tensor.shape) * 3)
            for parameter in model.parameters():
                parameter.data.fill_(7)
            sender.send(version)
            assert state_of(model) == state_of(cold_start(built, with_aliases(), engine))
            for name, tensor in tensors_of(model).items():
                assert tensor is places[name][0] and tensor.data_ptr() == places[name][1], name
    return sink


@contextlib.contextmanager
def connected(sink, tensors, aliases=None, **options):
    """Groups are as small as can be, so tensors meet in one only if the sink asks for that."""
    address = free_address()
    sender = reshard.Sender(Tensors(tensors, aliases), address, options=reshard.Options(group_bytes=64, **options))
    with contextlib.closing(sender), contextlib.closing(reshard.Receiver(sink, address)):
        yield sender
