"""What programs may rely on. Run as a script, this prints what public_api.txt should hold."""

import ast
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import reshard

PACKAGE = Path(reshard.__file__).parent
ONLY_RETURNED = {"Audit", "EngineReport", "Report", "Sending"}
SPECIAL_METHODS = {"__enter__", "__exit__", "__getitem__", "__len__"}


def public_modules():
    """Each with its `__all__`, which is read from the source since some cannot be imported without verl."""
    for path in sorted(PACKAGE.rglob("*.py")):
        parts = [part for part in path.relative_to(PACKAGE.parent).with_suffix("").parts if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            (names,) = (node.value for node in ast.parse(path.read_text()).body if ast.unparse(node)[:7] == "__all__")
            yield ".".join(parts), sorted(ast.literal_eval(names))


def signature(function):
    """Without annotations, which each release of Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def is_ours(value):
    return value.__module__.startswith("reshard")


def describe_function(name, function):
    marks = " abstract" * getattr(function, "__isabstractmethod__", False)
    return name + signature(function) + marks + " async" * inspect.isasyncgenfunction(function)


def describe_class(name, kind):
    has_constructor = inspect.isfunction(kind.__init__) and kind.__name__ not in ONLY_RETURNED
    bases = [base.__name__ for base in kind.__bases__ if base is not object and base.__name__ != kind.__name__]
    yield name + (signature(kind) if has_constructor else "") + "".join(f" is {base}" for base in bases)
    members = {key for base in kind.__mro__ if is_ours(base) for key in vars(base)}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for key in sorted(members):
        if not key.startswith("_") or key in SPECIAL_METHODS:
            member = getattr(kind, key, None)
            yield describe_function(f"{name}.{key}", member) if inspect.isfunction(member) else f"{name}.{key}"


def describe(name, value):
    if get_origin(value) is Literal:
        return [f"{name} allows {word!r}" for word in get_args(value)]
    if inspect.isfunction(value):
        return [describe_function(name, value)]
    if inspect.isclass(value) and is_ours(value):
        return describe_class(name, value)
    return [name]


def public_api():
    for module, names in public_modules():
        yield module
        for name in names:
            value = None if module.startswith("reshard.verl") else getattr(import_module(module), name)
            yield from describe(f"{module}.{name}", value)
    report = dict.fromkeys((field.name for field in dataclasses.fields(reshard.Report)), 0)
    report |= {"replicas": (0,), "fallbacks": {}}
    yield from (f"metric {name}" for name in sorted(reshard.Report(**report).metrics()))


def test_the_public_names_and_signatures_are_those_that_were_promised():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
