#!/usr/bin/env bash
# DeepSeek-V4-Flash with its MXFP4 experts on the plugin's kernels too, on two cards by default.
# It is not known whether they beat the engine's on sm_12x. Once `sm12x tune` has measured both,
# its result decides.
#
#   examples/serve_v4_flash.sh vllm|sglang [more flags for that engine]
#
# Look for "MXFP4 MoE (E=256, H=4096, I=1024) runs on ...; self-check passed" in the log.
set -euo pipefail
export SM12X_PREFER=${SM12X_PREFER-moe}
model=${MODEL:-deepseek-ai/DeepSeek-V4-Flash}

case ${1:-} in
  vllm) serve=(vllm serve "$model") ;;
  sglang) serve=(sglang serve --model-path "$model") ;;
  *) echo "usage: $0 vllm|sglang [more flags for that engine]" >&2; exit 2 ;;
esac
shift
[[ " $*" =~ \ --?(tp|tensor.parallel) ]] || serve+=(--tensor-parallel-size 2)

exec "$(dirname "$0")/serve.sh" "${serve[@]}" --plugin sm12x --host 127.0.0.1 "$@"
