"""`vllm serve --plugin sm12x` on random weights in other formats, with CUDA graphs on."""

import contextlib
import random
import statistics

from tests.gpu import raced
from tests.gpu.serving import NEW_TOKENS, assert_servers_agree, distance
from tests.gpu.vllm.server import Vllm
from tests.support.checkpoints import VOCABULARY, write_checkpoint
from tests.support.v4_checkpoint import V4_FLAGS, write_v4_checkpoint

ON = "--plugin", "sm12x"


def test_a_race_and_a_handover_change_no_accuracy(trained_model, tmp_path):
    log = raced.assert_both_are_as_close_as_stock(Vllm, trained_model, tmp_path)
    assert "Directly load" in log, "the second start compiled the model again"


def test_scales_by_channel_agree_with_stock(tmp_path):
    model = write_checkpoint(tmp_path / "model", "channel")
    stock, ours = Vllm(model, tmp_path / "stock.log"), Vllm(model, tmp_path / "ours.log", *ON)
    assert_servers_agree(stock, ours)
    ours.assert_log_shows("runs on Sm12xExperts")


def test_mxfp4_experts_agree_with_stock_on_the_same_values_in_fp8(tmp_path):
    stock = Vllm(
        write_checkpoint(tmp_path / "fp8", "block", "mxfp4 in fp8"), tmp_path / "stock.log"
    )
    ours = Vllm(write_checkpoint(tmp_path / "fp4", "block", "mxfp4"), tmp_path / "ours.log", *ON)
    assert_servers_agree(stock, ours)
    ours.assert_log_shows("MXFP4 MoE .* runs on Sm12xExperts")


def test_a_deepseek_v4_with_compressed_attention_answers(tmp_path):
    model, rng = write_v4_checkpoint(tmp_path), random.Random(0)
    # The last is long enough for the indexer to drop some of the compressed keys.
    prompts = [rng.choices(range(2, VOCABULARY), k=length) for length in (3, 140, 600, 3000)]
    flags = dict(deep_gemm=True, SM12X_OPS="moe,linear")
    with contextlib.closing(Vllm(model, tmp_path / "log", *V4_FLAGS, *ON, **flags)) as server:
        server.wait_until_ready()
        decoded = server.generate(prompts)
        scored = server.score(prompts, decoded)
    server.assert_log_shows("MXFP4 MoE .* runs on Sm12xExperts", "runs on Sm12xLinearKernel")
    assert [len(text) for text in decoded] == [NEW_TOKENS] * len(prompts)
    # Unrelated log-probabilities would differ by more than their spread.
    spread = statistics.stdev(value for text in decoded for _, value in text)
    print(f"decoding against prefill {distance(decoded, scored):.3f}, of a spread of {spread:.3f}")
    assert distance(decoded, scored) < spread / 4
