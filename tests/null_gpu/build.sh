#!/bin/sh
# usage: build.sh ENV
# Builds ENV/null-gpu/libcuda.so.1 for the CUDA 13 build of torch in the virtual environment ENV. Needs gcc.
set -eu
site=$("$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
runtime=$site/nvidia/cu13
driver_headers=$site/triton/backends/nvidia/include
source=$(dirname "$0")/driver.c

every_entry_point() {
  nm -D --defined-only "$runtime/lib/libcudart.so.13" "$runtime/lib/libcublas.so.13" "$runtime/lib/libcublasLt.so.13" |
    grep -oP ' T \K(cuda|cublas)\w+'
  grep -oP '\bcu[A-Z]\w+' "$driver_headers/cuda.h"
}

# Those that return a string or a struct are left to the real libraries, where they need no device.
missing_entry_points() {
  every_entry_point | sort -u | grep -vE 'GetError(String|Name)$|GetStatus|CreateChannel' |
    grep -vxF "$(grep -oP '^ENTRY\(\K\w+' "$source")"
}

# Each of them succeeds, and is counted if it launches work.
stubs() {
  missing_entry_points | awk '{
    result = /Launch(Cooperative)?Kernel|[gG]emm|gemv|LtMatmul$|MemsetAsync/ ? "launch()" : "SUCCESS"
    print "ENTRY(" $1 ", ()) { return " result "; }"
  }'
}

mkdir -p "$1/null-gpu"
{ cat "$source"; stubs; } |
  gcc -x c - -O1 -w -shared -fPIC -I"$runtime/include" -I"$driver_headers" \
    -Wl,-soname,libcuda.so.1 -o "$1/null-gpu/libcuda.so.1"
