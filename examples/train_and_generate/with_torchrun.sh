#!/usr/bin/env bash
# Runs the trainer and the engine as two jobs on this host: with_torchrun.sh [--model NAME] [--steps N]
set -euo pipefail
job=$(dirname "$0")/job.py
address=${ADDRESS:-127.0.0.1:29650}
torchrun=("${PYTHON:-python3}" -m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0
  --local-addr=127.0.0.1)

trap 'jobs -p | xargs -r kill 2>/dev/null' EXIT
"${torchrun[@]}" --nproc-per-node=2 "$job" trainer "$address" "$@" &
# SmolLM2 has 3 KV heads.
"${torchrun[@]}" --nproc-per-node=3 "$job" engine "$address" "$@" &
wait -n
wait -n
