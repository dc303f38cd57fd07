# Sourced after setup.sh. A stack is the environment that a user's `pip install` line gives, with our wheel in it.
# RESHARD_IN_TREE=1 takes the checkout's package instead, which `tools/build release python` has built.
# UV_EXCLUDE_NEWER=DATE resolves as on that day.
# shellcheck shell=bash disable=SC2034

stacks=(verl-vllm verl-newest-vllm verl-sglang verl-newest-sglang verl-megatron megatron vllm sglang)
uv=(build/python/bin/uv --quiet)

# describe_stack NAME: sets what a user gives to `pip install`, and the folders of tests/stacks that run there.
# `override` is for the stacks whose own pins contradict each other. docs/releases.md has the conflicts.
describe_stack() {
  override=
  export MIXTURE_IN=standalone
  case $1 in
  verl-vllm) install='verl[vllm]==0.9.1' tests='vllm_workers verl_jobs' ;;
  verl-newest-vllm) install='verl[verl-core]==0.9.1 vllm>=0.24' tests='vllm_workers verl_jobs' MIXTURE_IN=colocated ;;
  verl-sglang) install='verl[sglang]==0.9.1 kernels<0.15' override=transformers==5.9.0 tests=verl_jobs ;;
  verl-newest-sglang) install='verl[verl-core]==0.9.1 sglang>=0.5.12' tests=verl_jobs ;;
  verl-megatron)
    install='verl[verl-core]==0.9.1 vllm==0.24.0 megatron-bridge==0.5.1 megatron-core==0.18.0'
    tests='verl_megatron megatron_bridge/test_families.py megatron_bridge/test_traced.py'
    override='flashinfer-python==0.6.12 flashinfer-cubin==0.6.12'
    ;;
  megatron)
    install='vllm==0.36.0 megatron-bridge==0.8.0 nvidia-modelopt' tests=megatron_bridge
    override='megatron-core==0.21.0 flashinfer-python==0.7.6.post1'
    ;;
  vllm) install='vllm accelerate ray' tests='vllm_workers vllm_updater hub_data' ;;
  sglang) install='sglang>=1 accelerate ray' tests=sglang_updater ;;
  *) echo "There is no stack $1. The stacks are: ${stacks[*]}" >&2 && exit 2 ;;
  esac
}

# prepare_stacks: gets what all of them need. They have no network, so that includes the one real model.
prepare_stacks() {
  need_packages iproute2
  need_torch
  if [[ -z ${RESHARD_IN_TREE:-} ]]; then
    tools/build release reshard_interface # Installs the C++ libraries.
    rm -f build/wheel/reshard-*.whl
    "${uv[@]}" build --wheel --python build/python/bin/python --out-dir build/wheel \
      --config-setting build-dir=build/wheel --config-setting "cmake.define.RESHARD_WERROR=${RESHARD_WERROR:-OFF}"
  fi
  SMOLLM2=$(HF_HUB_DISABLE_PROGRESS_BARS=1 build/python/bin/python -c 'import huggingface_hub as hub
print(hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]))')
  export SMOLLM2
}

# need_stack NAME: installs what the resolver chooses in build/stacks, less the packages that are only GPU kernels.
need_stack() {
  describe_stack "$1"
  local folder=build/stacks/$1 wanted
  wanted="$install $override ${UV_EXCLUDE_NEWER:-} $(cat tests/stacks/{*.txt,no_gpu/pyproject.toml})"
  if [[ ! -f $folder/wanted || $(<"$folder/wanted") != "$wanted" ]]; then
    echo "Installing $install in $folder" >&2
    "${uv[@]}" venv --clear --python build/python/bin/python "$folder"
    tr ' ' '\n' <<<"$override" >"$folder/override.txt"
    tr ' ' '\n' <<<"$install pytest" | "${uv[@]}" pip compile --python "$folder/bin/python" --no-annotate --no-header \
      --overrides "$folder/override.txt" --excludes tests/stacks/not-on-pypi.txt --output-file "$folder/resolved.txt" -
    grep -v '^#' tests/stacks/gpu-only.txt | grep -vEf - "$folder/resolved.txt" |
      "${uv[@]}" pip install --python "$folder" --no-deps --requirement - --editable tests/stacks/no_gpu
    echo "$wanted" >"$folder/wanted"
  fi
  [[ -n ${RESHARD_IN_TREE:-} ]] || "${uv[@]}" pip install --python "$folder" --no-deps --reinstall build/wheel/reshard-*.whl
  echo "== $1: $(grep -E '^(megatron-(bridge|core)|ray|sglang|torch|transformers|verl|vllm)==' "$folder/resolved.txt" | xargs)"
}

# in_stack NAME ARGUMENT...: runs its Python with no interface but loopback. Nothing that it starts outlives it.
in_stack() (
  [[ -z ${RESHARD_IN_TREE:-} ]] || export PYTHONPATH=$PWD/adapters${PYTHONPATH:+:$PYTHONPATH}
  [[ -n ${RESHARD_IN_TREE:-} ]] || export RESHARD=$PWD/build/stacks/$1/bin/reshard
  export HF_HUB_OFFLINE=1 DO_NOT_TRACK=1 RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 WANDB_MODE=disabled
  export GLOO_SOCKET_IFNAME=lo VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1
  export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_memory_monitor_refresh_ms=0 RAY_worker_niceness=0
  export OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false TORCHDYNAMO_DISABLE=1
  export PYTHONDONTWRITEBYTECODE= # Or each of a job's processes would compile the frameworks anew.
  export HOME=/dev/shm XDG_CONFIG_HOME=/dev/shm # So the user's token and the engines' caches end with it.
  local as_root=()
  ((EUID == 0)) || as_root=(--map-root-user)
  # Without that file, Ray asks the clouds' metadata servers where it is.
  local start='ip link set lo up && mount -t tmpfs -o mode=700 tmpfs /dev/shm && echo {} >~/ray_bootstrap_config.yaml'
  unshare "${as_root[@]}" --net --pid --fork --kill-child --mount-proc bash -c "$start"' && "$@"; exit $?' - \
    "$PWD/build/stacks/$1/bin/python" "${@:2}"
)
