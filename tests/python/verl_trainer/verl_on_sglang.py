"""Lets verl 0.9.1's adapter, which is written for SGLang 0.5.12, be imported and made with SGLang 1.0.

With 0.5.12 it changes nothing.
"""

from unittest import mock

import cpu_sglang

# isort: split
import aiohttp
import sglang.srt.utils

# verl sends no key, so a server that it drives unaided can have none.
KEYS = dict(api_key=cpu_sglang.API_KEY, admin_api_key=cpu_sglang.ADMIN_KEY)
if cpu_sglang.IS_OLD:
    KEYS = dict.fromkeys(KEYS, "null")
else:
    from sglang.srt.entrypoints.server_utils import set_prometheus_multiproc_dir
    from sglang.srt.utils.process import set_ulimit

    vars(sglang.srt.utils).update(set_prometheus_multiproc_dir=set_prometheus_multiproc_dir, set_ulimit=set_ulimit)

from verl.workers.rollout.sglang_rollout.sglang_rollout import AsyncHttpServerAdapter  # noqa: E402

if not cpu_sglang.IS_OLD:
    AsyncHttpServerAdapter.__abstractmethods__ -= {"begin_weight_update", "end_weight_update"}


def give_the_key():
    """For one of verl's processes: SGLang 1.0 wants the admin key on the routes that verl calls without one."""
    if cpu_sglang.IS_OLD:
        return
    headers = {"Authorization": f"Bearer {cpu_sglang.ADMIN_KEY}"}
    session = aiohttp.ClientSession
    mock.patch("aiohttp.ClientSession", lambda **arguments: session(headers=headers, **arguments)).start()
