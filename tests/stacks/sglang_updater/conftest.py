import os
from pathlib import Path

import cpu_sglang

os.environ.update(cpu_sglang.ENVIRONMENT, **cpu_sglang.only_models("llama", "qwen3", "qwen3_moe"))
# For SGLang's processes and Ray's actors.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])]))
