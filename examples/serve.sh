#!/usr/bin/env bash
# Runs a serve command only if it will start, and the kernels pass on this card.
#
#   examples/serve.sh vllm serve deepseek-ai/DeepSeek-V3 --plugin sm12x --tensor-parallel-size 8
set -euo pipefail
[ $# -gt 1 ] || { echo "usage: $0 SERVE_COMMAND..." >&2; exit 2; }

sm12x doctor --strict -- "$@"
sm12x check
exec env "$@"
