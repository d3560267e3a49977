#!/usr/bin/env bash
# DeepSeek-V4-Flash on two RTX PRO 6000 cards, with its MXFP4 experts on the plugin's kernels.
#
#   examples/serve_v4_flash.sh vllm|sglang [more flags for that engine]
#
# Not run: this recipe, on any machine; the published checkpoint; the kernels on an sm_12x card.
# Run on one H100, with random weights:
#   - V4-Flash's expert layer as two TP ranks, through each engine's weight loader;
#   - in vLLM, a whole three-layer V4 with compressed attention;
#   - in SGLang, a whole three-layer V3 with experts in V4's format.
#
# The experts take 147 GB of the cards' 192, so the context starts small: raise it as far as the
# engine's KV cache allows.
#
# Look for "MXFP4 MoE (E=256, H=4096, I=1024) runs on ...; self-check passed" in the log.
set -euo pipefail
model=${MODEL:-deepseek-ai/DeepSeek-V4-Flash}

# This takes the experts from DeepGEMM (vLLM) or FlashInfer (SGLang). It is not known which is
# faster on these cards: once `sm12x tune` has measured both, its result decides.
export SM12X_PREFER=${SM12X_PREFER-moe}

case ${1:-} in
  vllm)
    serve=(vllm serve "$model" --tensor-parallel-size 2 --max-model-len 32768
      --kv-cache-dtype fp8 --reasoning-parser deepseek_v4)
    ;;
  sglang)
    serve=(sglang serve --model-path "$model" --tp-size 2 --context-length 32768
      --mem-fraction-static 0.9 --reasoning-parser deepseek-v4)
    ;;
  *)
    echo "usage: $0 vllm|sglang [more flags for that engine]" >&2
    exit 2
    ;;
esac

# Seconds now, rather than a failure after the weights have loaded.
sm12x doctor "$model" --tp 2
sm12x check

exec "${serve[@]}" --plugin sm12x --host 127.0.0.1 "${@:2}"
