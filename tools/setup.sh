# Sourced by the scripts beside it. Moves to the project's root, and offers ways to install what is missing.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# need_packages NAME...: installs the Debian or Ubuntu packages that are missing.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. Going on as if it had the likes of: $*" >&2
    return
  fi
  local name missing=() as_root=()
  for name; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" \
    >/dev/null
}

# need_torch: makes build/python, with PyTorch and all that the Python tests need.
# conda-forge has a PyTorch without CUDA. Without micromamba, or with RESHARD_PIP_ONLY set, pip brings the usual one.
need_torch() {
  local folder=$PWD/build/python torch=2.13.0 vision=0.28.0 wanted
  wanted=$(echo $torch $vision && cat tests/python/requirements.txt tests/python/*/requirements*.txt)
  [[ -f $folder/wanted && $(<"$folder/wanted") == "$wanted" ]] && return
  echo "Installing PyTorch and the frameworks in $folder" >&2
  if [[ ! -x $folder/bin/pip && -z ${RESHARD_PIP_ONLY:-} ]] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge python=3.12 pip \
      "pytorch=$torch=cpu*" "torchvision=$vision=cpu*" || rm -rf "$folder"
  fi
  if [[ ! -x $folder/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
    python3 -m venv "$folder"
  fi
  local file with=() without=()
  for file in tests/python/requirements.txt tests/python/*/requirements.txt; do with+=(--requirement "$file"); done
  # These would bring CUDA, which the tests do not call.
  for file in tests/python/*/requirements-no-deps.txt; do without+=(--requirement "$file"); done
  local install=("$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts)
  PIP_ROOT_USER_ACTION=ignore "${install[@]}" torch==$torch torchvision==$vision "${with[@]}"
  PIP_ROOT_USER_ACTION=ignore "${install[@]}" --no-deps "${without[@]}"
  echo "$wanted" >"$folder/wanted"
}

# Open MPI refuses to start as root, which is what most containers run as.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
