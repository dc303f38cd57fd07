"""The two kinds of Ray actor that RL frameworks have. Neither has a method for reshard."""

import vllm

from engines import SETTINGS, generate, generate_async


class IsLLM(vllm.LLM):
    def __init__(self, folder):
        super().__init__(folder, **SETTINGS)

    def sample(self):
        return generate(self)

    def differences_from(self, folder):
        return self.collective_rpc("differences_from", args=(folder,))


class HasAsyncLLM:
    def __init__(self, folder):
        self.llm = vllm.AsyncLLMEngine.from_engine_args(vllm.AsyncEngineArgs(folder, **SETTINGS))

    async def sample(self):
        return await generate_async(self.llm)

    async def differences_from(self, folder):
        return await self.llm.collective_rpc("differences_from", args=(folder,))
