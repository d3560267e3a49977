"""A few full-size layers of V4 or V4.1 with random weights, in an engine that a test can watch."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from sm12x_plugin.bench.server import free_port
from sm12x_plugin.core.imports import when_imported
from tests.gpu import v4
from tests.gpu.serving import as_a_host


def write_model(folder, name, drafter, ranks):
    from benchmarks.ranks import write_rank
    from tests.support.vllm_attention import V41_LAYERS

    write_rank(folder, name, 6 if name == "v4.1-flash" else 2, drafter)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {key: ranks * text[key] for key in ("num_attention_heads", "o_groups")}
    text |= dict(n_routed_experts=32, moe_intermediate_size=256 * ranks, vocab_size=1024)
    if name == "v4.1-flash":
        text |= V41_LAYERS | dict(candidate_topk_blocks=128)
        text["compress_ratios"] = [*text["compress_ratios"], 0, 0, 0]
    (folder / "config.json").write_text(json.dumps(config))


def start(folder, name, drafter, variables, before_loading):
    """Return vLLM on the plugin. `before_loading` may patch it, once its variables are set."""
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", **v4.ALL_OURS, **variables)
    from vllm import LLM

    from benchmarks.ranks import DRAFTS, LOAD_FORMAT, leave_out_hoppers_mhc

    # sm_120 has none of Hopper's own kernels for V4.1, and does not widen its weights.
    leave_out_hoppers_mhc()
    dense = "vllm.models.deepseek_v41.nvidia.quantization"
    when_imported(dense, lambda: setattr(sys.modules[dense], "mxfp8_linear_as_bf16", lambda: False))
    backend = dict(backend="FLASHMLA_SPARSE_DSV41", indexer_sparse_logits=False)
    own = dict(language_model_only=True, attention_config=backend, max_num_batched_tokens=1024)
    before_loading()
    ranks = int(variables.get("WORLD_SIZE", 1))
    return LLM(
        str(folder),
        load_format=LOAD_FORMAT,
        skip_tokenizer_init=True,
        enforce_eager=True,
        seed=0,
        max_model_len=8192,
        max_num_seqs=8,
        kv_cache_dtype="fp8",
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=2**29,
        kernel_config={"enable_jit_warmup": False},
        speculative_config=json.loads(DRAFTS[drafter][1]),
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher" if ranks > 1 else None,
        disable_custom_all_reduce=True,
        additional_config={"dspark_fused_markov": False},
        # For V4, vLLM would compile its hyper-connections anew for each larger size of batch.
        **(own if name == "v4.1-flash" else dict(max_num_batched_tokens=128)),
    )


def on_ranks(ranks, job, *arguments):
    """Run a job in a process for each rank, all on one card. Its last argument is for `start`."""
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(job, *arguments, each) for each in _variables_of(ranks)]
        return [each.result() for each in running]


def _variables_of(ranks):
    if ranks == 1:
        return [{}]
    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ranks))
    shared |= dict(LOCAL_RANK="0", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    return [shared | as_a_host(rank) | dict(RANK=str(rank)) for rank in range(ranks)]
