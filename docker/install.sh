#!/bin/sh
# Installs the checkout into a new environment: install.sh FOLDER [CMake flags for ggml]
set -eu
environment=$1
shift

# ggml would otherwise be built for the CPU of the machine that builds the image, and crash on an older one.
# Our own kernels need no such flag: they are built for each instruction set, and chosen at run time.
portable="-DGGML_NATIVE=OFF"
if [ "$(uname -m)" = x86_64 ]; then
  for feature in SSE42 AVX AVX2 BMI2 FMA F16C; do
    portable="$portable -DGGML_$feature=${AVX2:-ON}"
  done
fi

python3 -m venv "$environment"
CMAKE_ARGS="$portable $*" "$environment/bin/pip" install --no-cache-dir --no-binary ggml-python \
  "$(dirname "$0")/..[${EXTRAS:-cluster,serve}]"
