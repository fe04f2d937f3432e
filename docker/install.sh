#!/usr/bin/env bash
# install.sh VENV_DIRECTORY EXTRAS: install the package with pinned dependencies and compile its CPU code.
set -euo pipefail
venv_directory=$1 extras=$2
script_directory=$(cd "$(dirname "$0")" && pwd)

python3 -m venv "$venv_directory"
"$venv_directory/bin/pip" install --no-cache-dir --constraint "$script_directory/constraints.txt" \
    "$script_directory/..[$extras]"

# The image runs on other CPU models than the build machine's, so compile for each portable target.
targets=$("$venv_directory/bin/python" -I -c \
    'from conclave_gpu.backends.cpu.jit import get_portable_targets; print(*get_portable_targets())')
for target in $targets; do
    NUMBA_CPU_NAME=$target NUMBA_CPU_FEATURES="" "$venv_directory/bin/python" -I "$script_directory/warm.py"
done
chmod -R a+rX "$venv_directory"
