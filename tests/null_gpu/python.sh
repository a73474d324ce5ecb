#!/bin/sh
# usage: [NULL_SM=75|86|90] [NULL_MIB=8192] python.sh ENV ARGUMENT...
# Runs the Python of ENV on the null GPU that build.sh left there. NULL_SM is the compute capability: 75 is a T4,
# 86 an RTX 30 and 90 an H100. NULL_MIB is its memory.
environment=$(realpath "$1")
shift
export LD_PRELOAD="$environment/null-gpu/libcuda.so.1" TRITON_LIBCUDA_PATH="$environment/null-gpu"
exec "$environment/bin/python" "$@"
