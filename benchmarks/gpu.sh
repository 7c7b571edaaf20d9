#!/usr/bin/env bash
# Runs the GPU tests and benchmarks. Requires a CUDA build of PyTorch, and `pip install -e '.[dev]'`.
# Usage: gpu.sh [run_tests] [run_fusion_benchmarks] [fill_caches] [run_benchmarks]; all of them by default.
set -euo pipefail
cd "$(dirname "$0")/.."

MAX_PROCESS_COUNT=16

run_tests() {
  OMP_NUM_THREADS=1 python -m pytest -q -n auto --maxprocesses "$MAX_PROCESS_COUNT" \
    -k '(triton or cuda or graphed) and not compiles'
}

# Prints the arguments of layers.py for each parallel compilation job, one job per line.
list_compilation_jobs() {
  for group in {channels_last,contiguous}.{float32,bfloat16}; do
    echo "--shapes large --all-peers --only train.$group.(ResNet|VGG)"
    echo "--shapes random --only train.$group"
    echo "--shapes large --only train.$group"
    echo "--shapes large --only eval.$group"
  done
}

# Prints the commands that compile the kernels of the fusion benchmarks, one per line.
list_fusion_jobs() {
  for layout in channels_last contiguous; do
    for model in ResNet-18 VGG-11-BN; do
      echo "benchmarks/models.py --device cuda --seconds 0 --compile --models $model --layouts $layout"
    done
    for index in {0..7}; do
      echo "benchmarks/fused_blocks.py --device cuda --seconds 0 --dtype bfloat16 --only $index --layouts $layout"
    done
  done
}

run_fusion_benchmarks() {
  list_fusion_jobs | OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=2 xargs -L1 -P 6 python > /dev/null
  for arguments in "fused_blocks.py --dtype bfloat16 --seconds 0.05" "models.py --compile --models ResNet-18 VGG-11-BN"; do
    printf '\n## %s\n\n' "$arguments"
    python benchmarks/$arguments --device cuda
  done
}

# Compilation takes longer than timing, so fill the kernel caches first, on several cores.
fill_caches() {
  local process_count=$(($(nproc) < MAX_PROCESS_COUNT ? $(nproc) : MAX_PROCESS_COUNT))
  list_compilation_jobs | OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 xargs -L1 -P "$process_count" \
    python benchmarks/layers.py --device cuda --seconds 0 > /dev/null
}

time_layers() {
  printf '\n## %s\n\n' "$*"
  python benchmarks/layers.py --device cuda --seconds 0.02 "$@"
}

run_benchmarks() {
  time_layers --shapes large
  time_layers --shapes random --graphs --only train
  time_layers --shapes paper --only 'train.*32x32'
  time_layers --shapes paper --only 'train.*32x32' --graphs
  time_layers --shapes large --all-peers --only 'train.*(ResNet|VGG)'
  printf '\n## training_step.py\n\n'
  python benchmarks/training_step.py --device cuda
}

for stage in ${*:-run_tests run_fusion_benchmarks fill_caches run_benchmarks}; do
  "$stage"
done
