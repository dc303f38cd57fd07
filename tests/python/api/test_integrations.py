"""The integrations use Sender, Receiver, Source and Sink as any other program would."""

import ast
import inspect
from pathlib import Path

import reshard

PACKAGE = Path(reshard.__file__).parent
CLASSES = reshard.Sender, reshard.Sending, reshard.Receiver, reshard.TensorReceiver


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def attributes_in(source):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def test_no_integration_touches_a_private_member_of_a_sender_or_a_receiver():
    members = {node.attr for kind in CLASSES for node in attributes_in(inspect.getsource(kind)) if is_own(node)}
    private = set(filter(is_private, members.union(*map(vars, CLASSES))))
    assert {"_links", "_callbacks"} <= private
    touched = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}: {node.attr}"
        for folder in ("_engines", "_control", "vllm", "sglang", "verl")
        for path in (PACKAGE / folder).rglob("*.py")
        for node in attributes_in(path.read_text())
        if node.attr in private and not is_own(node)
    ]
    assert touched == []


def test_sources_and_sinks_have_no_private_hooks():
    hooks = [
        name for kind in (reshard.Source, reshard.Sink) for name, _ in inspect.getmembers(kind, inspect.isfunction)
    ]
    assert list(filter(is_private, hooks)) == []
