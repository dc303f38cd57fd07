"""Classes for Ray actors."""

import asyncio

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput

from sglang_updater.engines import ARGUMENTS, LONG, request


class IsEngine(Engine):
    """It has an event loop, and generates while it is updated."""

    def __init__(self, folder):
        super().__init__(model_path=folder, tp_size=2, load_format="dummy", **ARGUMENTS)

    async def answer(self, prompt):
        return await self.async_generate(**request(prompt))

    async def start_request(self, prompt):
        """Returns after its first token."""

        async def finish():
            return [answer async for answer in stream][-1]

        stream = await self.async_generate(**request(prompt, LONG), stream=True)
        await anext(stream)
        self.rest = asyncio.create_task(finish())

    async def finish_request(self):
        return await self.rest

    async def sleep(self):
        await self.tokenizer_manager.release_memory_occupation(ReleaseMemoryOccupationReqInput())


class HasEngine:
    """It does one thing at a time."""

    def __init__(self, folder):
        self.engine = Engine(model_path=folder, **ARGUMENTS)

    def answer(self, prompt):
        return self.engine.generate(**request(prompt))

    def sleep(self):
        self.engine.release_memory_occupation()
