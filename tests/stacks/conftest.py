import os
import tempfile

# Usage reports are off, and each server is told that loopback is all there is.
os.environ.update(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", RAY_USAGE_STATS_ENABLED="0", VLLM_NO_USAGE_STATS="1")
os.environ.update(WANDB_MODE="disabled", GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1")
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TORCHDYNAMO_DISABLE="1")
# The user's token is made there, and not in the real home folder.
SETTINGS = tempfile.TemporaryDirectory(prefix="reshard-")
os.environ["XDG_CONFIG_HOME"] = SETTINGS.name
