"""Serve a small DeepSeek-V4 on our MXFP4 kernels and on vLLM's Triton ones, and compare the two.

    python -m tests.gpu.vllm.compare_v4 [--fp8-wo-a]

vLLM's kernel keeps activations in 16 bits, so the servers differ by more than either does from
itself. SM12X_TEST_SERVE_ARGS adds flags to both.
"""

import argparse
import tempfile
from pathlib import Path

from tests.gpu.serving import compare_servers
from tests.gpu.vllm.test_serve import Vllm
from tests.v4_checkpoint import write_v4_checkpoint


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    as_published = "as published; it needs DeepGEMM, which compiles for minutes"
    parser.add_argument("--fp8-wo-a", action="store_true", help=as_published)
    fp8_wo_a = parser.parse_args().fp8_wo_a

    flags = ["--kv-cache-dtype", "fp8", "--tokenizer-mode", "hf"]
    flags += ["--kernel-config", '{"enable_jit_warmup": false}']
    if not fp8_wo_a:
        flags += ["--linear-backend", "triton"]
    choices = {"stock": ["--moe-backend", "triton_unfused"], "ours": ["--plugin", "sm12x"]}
    with tempfile.TemporaryDirectory() as folder:
        model = write_v4_checkpoint(Path(folder), fp8_wo_a)
        stock, ours = (
            Vllm(model, model / f"{name}.log", *flags, *choice, deep_gemm=fp8_wo_a)
            for name, choice in choices.items()
        )
        compare_servers(stock, ours)
        print(*(line for line in ours.log.read_text().splitlines() if "sm12x:" in line), sep="\n")


if __name__ == "__main__":
    main()
