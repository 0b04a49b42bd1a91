# Sourced by the other scripts. Makes .venv in the repository, builds jax-ep into it unless the
# native sources are unchanged, and activates it. PYTHON names the interpreter for a new .venv.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [ ! -x "$root/.venv/bin/pip" ]; then
  "${PYTHON:-python3}" -m venv "$root/.venv"
fi
source "$root/.venv/bin/activate"

packages=(--editable "$root[examples]")
if nvidia-smi -L >/dev/null 2>&1; then
  # JAX's plugin for the newest CUDA that the driver runs.
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n '1s/\..*//p')
  packages+=("jax[cuda$((driver >= 580 ? 13 : 12))]")
else
  # The CUDA code takes minutes to compile, and could not run here.
  export JAX_EP_CUDA=${JAX_EP_CUDA:-OFF}
fi
if [ "${JAX_EP_CUDA:-}" != OFF ] && [ "${JAX_EP_NVSHMEM:-}" != OFF ] && command -v nvcc >/dev/null; then
  packages+=("nvshmem4py-cu$(nvcc --version | sed -n 's/.*release \([0-9]*\).*/\1/p')")
fi

stamp=$(
  cd "$root"
  echo "${packages[*]} ${JAX_EP_CUDA:-} ${JAX_EP_NVSHMEM:-} ${CUDAARCHS:-} ${CUDAFLAGS:-}"
  command -v nvcc || true
  find pyproject.toml CMakeLists.txt csrc xla_ffi -type f -exec cksum {} + | sort
)
if [ "$stamp" != "$(cat "$root/.venv/built-from" 2>/dev/null)" ]; then
  echo "Building jax-ep into $root/.venv; with nvcc that takes a few minutes" >&2
  python -m pip install --quiet "pip>=25.1"  # For --group.
  python -m pip install --quiet "${packages[@]}"
  echo "$stamp" >"$root/.venv/built-from"
fi
