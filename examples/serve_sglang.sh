#!/usr/bin/env bash
# An FP8 DeepSeek on RTX PRO 6000 cards, with SGLang. This has not been run on them.
#
#   examples/serve_sglang.sh [MODEL] [CARDS] [more SGLang flags]
#
# Any FP8 checkpoint that fits will do. For one card:
#
#   examples/serve_sglang.sh Qwen/Qwen3-30B-A3B-FP8 1
#
# Look for "runs on the plugin's kernels" in the log, and then:
#
#   curl 127.0.0.1:30000/generate -H 'Content-Type: application/json' \
#       -d '{"text": "The capital of France is", "sampling_params": {"max_new_tokens": 16}}'
set -euo pipefail
model=${1:-deepseek-ai/DeepSeek-V3}
cards=${2:-8}

# Seconds now, rather than a failure after the weights have loaded.
sm12x doctor "$model" --tp "$cards"
sm12x check

exec sglang serve --model-path "$model" --plugin sm12x \
  --tp-size "$cards" --host 127.0.0.1 --context-length 16384 "${@:3}"
