"""What differs between SGLang's releases. All is found by trying, but for what a server would die of being asked.

| From   | SGLang                                                                                       |
| ------ | -------------------------------------------------------------------------------------------- |
| 0.5.15 | Keeps a rank's arguments in `runtime_context`                                                |
| 0.5.19 | Has methods for the weight version in its tokenizer manager and `Engine`                     |
| 0.5.20 | Tells of a pause, at /ready                                                                  |
| 0.5.21 | Takes tensors only in a session, whose end post-processes the weights                        |
| 1.0    | Wakes only what sleeps; lets a model refuse direct writes, and hold half of a fused weight   |
"""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

OLDEST, NEWEST = (0, 5, 12), (1, 0, 1)  # That we know.

_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater"
# We look for optional attributes on a model's modules, and would not notice if one were renamed. These are SGLang's own
# users of them, each with the first release to have it.
_CONVENTIONS = {
    "sglang.srt.layers.quantization.base_config:QuantizeMethodBase.process_weights_after_loading": OLDEST,
    "sglang.srt.layers.quantization.base_config:QuantizeMethodBase.restore_weights_before_loading": (0, 5, 21),
    f"{_UPDATER}:_direct_weight_update_error": (1, 0),
    f"{_UPDATER}:_discard_pending_weight_halves": (1, 0),
}


@dataclass(frozen=True)
class Features:
    """Of an engine, as the trainer sees it."""

    has_sessions: bool
    tells_of_pause: bool
    can_wake_twice: bool

    @staticmethod
    def of(version: str, has_route: Callable[[str], bool]) -> "Features":
        return Features(has_route("begin_weight_update"), has_route("ready"), _numbers(version) >= (1, 0))


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


# The rest runs in SGLang's own processes.


def installed() -> str:
    import sglang

    return str(sglang.__version__)


def is_known() -> bool:
    return OLDEST <= _numbers(installed()) <= NEWEST


def missing_convention() -> str | None:
    """A name that this release should have, and lacks."""
    for name, first in _CONVENTIONS.items():
        try:
            if _numbers(installed()) >= first:
                pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return name
    return None


def server_args() -> Any:
    try:
        from sglang.srt.runtime_context import get_server_args
    except ImportError:
        from sglang.srt.server_args import get_global_server_args as get_server_args
    return get_server_args()


def weight_version(manager: Any) -> str:
    has_method = hasattr(manager, "config_value")
    return str(manager.config_value("weight_version") if has_method else manager.server_args.weight_version)


async def set_weight_version(manager: Any, request: Any) -> None:
    if hasattr(manager, "update_weight_version"):
        await manager.update_weight_version(request)
    else:
        manager._update_weight_version_if_provided(request.new_version)
