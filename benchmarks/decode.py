"""Decode tokens a second in vLLM, for layers as wide as one of DeepSeek-V3's eight TP ranks.

    python -m benchmarks.decode [--layers 12] [vLLM's engine flags]

The weights are random, and there is no communication. The three engines load side by side, about
1.5 GB a layer each, and then take turns, so that a host whose speed drifts slows them alike.
"""

import argparse
import multiprocessing.connection
import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.checkpoints import write_config

RANK_OF_V3 = dict(
    hidden_size=7168,
    q_lora_rank=1536,
    first_k_dense_replace=0,
    n_routed_experts=256,
    num_experts_per_tok=8,
    n_group=8,
    topk_group=4,
    vocab_size=129280 // 8,
)
SETTINGS = {
    "stock": {},
    "plugin, SM12X_OPS=moe": {"SM12X_PLUGIN": "1", "SM12X_OPS": "moe"},
    "plugin": {"SM12X_PLUGIN": "1"},
}
REQUESTS, SHORT, LONG = (1, 4, 16), 16, 208
ROUNDS = 5


def randomize(model):
    """vLLM's dummy weights are so small that every token would go to the same experts."""
    import torch

    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float8_e4m3fn:
            for part in parameter.data.split(16 if parameter.dim() == 3 else len(parameter)):
                part.copy_(torch.randn_like(part, dtype=torch.bfloat16).mul_(64))
        elif "weight_scale" in name or "norm" in name or "bias" in name:
            parameter.data.fill_(1e-4 if "scale" in name else float("norm" in name))
        else:
            parameter.data.normal_(std=1 if "embed" in name else 0.01)


def engine(name, model, flags, all_idle, turn, results):
    # DeepGEMM would warm up for minutes, so stock runs on CUTLASS and its Triton MoE kernel.
    os.environ.update(SETTINGS[name], SM12X_FORCE="1", VLLM_USE_DEEP_GEMM="0")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    fixed = "--load-format dummy --skip-tokenizer-init --max-model-len 512 --max-num-seqs 16 "
    fixed += "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 512M --disable-log-stats"
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = parser.parse_args(["--model", model, *fixed.split(), *flags])
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(arguments))
    llm.apply_model(randomize)

    def seconds(requests, tokens):
        prompts = [{"prompt_token_ids": [2 + n]} for n in range(requests)]
        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    for requests in REQUESTS:
        seconds(requests, SHORT)
    rounds = []
    for _ in range(ROUNDS):
        all_idle.wait()
        with turn:
            rounds.append(
                [n * (LONG - SHORT) / (seconds(n, LONG) - seconds(n, SHORT)) for n in REQUESTS]
            )
    results[name] = rounds
    all_idle.wait()  # An engine that shuts down would disturb the one being timed.


def median_and_range(rates):
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=12)
    options, flags = parser.parse_known_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Manager() as manager:
        write_config(Path(folder), "block", num_hidden_layers=options.layers, **RANK_OF_V3)
        shared = context.Barrier(len(SETTINGS)), context.Lock(), (results := manager.dict())
        processes = [
            context.Process(target=engine, args=(name, folder, flags, *shared)) for name in SETTINGS
        ]
        for process in processes:
            process.start()
        multiprocessing.connection.wait([process.sentinel for process in processes])
        shared[0].abort()  # If one ended early, the others must not wait for it.
        for process in processes:
            process.join()
        print(f"| Tokens a second, by requests | {' | '.join(map(str, REQUESTS))} |")
        for name in SETTINGS:
            cells = map(median_and_range, zip(*results[name], strict=True))
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
