#!/usr/bin/env bash
# DeepSeek-V4-Flash, on two cards by default. The first start races the plugin's kernels against
# the engine's.
#
#   examples/serve_v4_flash.sh vllm|sglang [more flags for that engine]
#
# Look for "kernels by batch size" in the log.
set -euo pipefail
model=${MODEL:-deepseek-ai/DeepSeek-V4-Flash}

case ${1:-} in
  vllm) serve=(vllm serve "$model") ;;
  sglang) serve=(sglang serve --model-path "$model") ;;
  *) echo "usage: $0 vllm|sglang [more flags for that engine]" >&2; exit 2 ;;
esac
shift
[[ " $*" =~ \ --?(tp|tensor.parallel) ]] || serve+=(--tensor-parallel-size 2)

exec "$(dirname "$0")/serve.sh" "${serve[@]}" --plugin sm12x --host 127.0.0.1 "$@"
