#!/usr/bin/env bash
# DeepSeek-V3 in FP8 on eight RTX PRO 6000 cards. This has not been run on them.
#
#   examples/serve_deepseek.sh [MODEL] [CARDS] [more vLLM flags]
#
# Any FP8 MoE checkpoint that fits will do. For one card:
#
#   examples/serve_deepseek.sh Qwen/Qwen3-30B-A3B-FP8 1
#
# Look for "runs on Sm12xExperts; self-check passed" in the log, and then:
#
#   curl 127.0.0.1:8000/v1/completions -H 'Content-Type: application/json' \
#       -d '{"prompt": "The capital of France is", "max_tokens": 16}'
set -euo pipefail

# Seconds now, rather than a failed check after the weights have loaded.
sm12x check

exec vllm serve "${1:-deepseek-ai/DeepSeek-V3}" --plugin sm12x \
  --tensor-parallel-size "${2:-8}" --host 127.0.0.1 --max-model-len 16384 "${@:3}"
