"""`vllm serve --plugin sm12x` on random weights in other formats, with CUDA graphs on."""

import contextlib
import re

from tests.gpu import int8, raced
from tests.gpu.serving import assert_servers_agree
from tests.gpu.vllm.server import Vllm, two_ranks
from tests.support.checkpoints import write_checkpoint

ON = "--plugin", "sm12x"


def test_a_race_and_a_handover_change_no_accuracy(trained_model, tmp_path):
    log = raced.assert_both_are_as_close_as_stock(Vllm, trained_model, tmp_path)
    assert "Directly load" in log, "the second start compiled the model again"


def test_two_ranks_reach_one_verdict(trained_model, tmp_path):
    raced.assert_two_ranks_reach_one_verdict(two_ranks, trained_model, tmp_path)


def test_the_check_and_the_race_take_nothing_from_the_kv_cache(trained_model, tmp_path):
    """No other process may take or free memory on the card."""

    def tokens(name, *flags):
        flags += "--enforce-eager", "--kv-cache-memory-bytes", "None"
        server = Vllm(trained_model, tmp_path / f"{name}.log", *flags, **raced.racing_in(tmp_path))
        with contextlib.closing(server):
            server.wait_until_ready()
        found = re.search(r"KV cache size: ([\d,]+) tokens", server.log.read_text())
        return int(found[1].replace(",", ""))

    first, later, stock = tokens("first", *ON), tokens("later", *ON), tokens("stock")
    print(f"Tokens in the KV cache: {first} after a race, {later} later, and {stock} on stock")
    assert "as measured on this card" in (tmp_path / "first.log").read_text()
    # The driver's memory for the kernels that were loaded counts too.
    assert first >= 0.99 * max(later, stock)


def test_scales_by_channel_agree_with_stock(tmp_path):
    model = write_checkpoint(tmp_path / "model", "channel")
    stock, ours = Vllm(model, tmp_path / "stock.log"), Vllm(model, tmp_path / "ours.log", *ON)
    assert_servers_agree(stock, ours)
    ours.assert_log_shows("runs on the plugin's kernels")


def test_mxfp4_experts_agree_with_stock_on_the_same_values_in_fp8(tmp_path):
    stock = Vllm(
        write_checkpoint(tmp_path / "fp8", "block", "mxfp4 in fp8"), tmp_path / "stock.log"
    )
    ours = Vllm(write_checkpoint(tmp_path / "fp4", "block", "mxfp4"), tmp_path / "ours.log", *ON)
    assert_servers_agree(stock, ours)
    ours.assert_log_shows("MXFP4 MoE .* runs on the plugin's kernels")


def test_an_int8_all_reduce_costs_little_accuracy(trained_model, tmp_path):
    graphs = "--cudagraph-capture-sizes", "1", "512", "--max-num-batched-tokens", "1024"
    log = int8.assert_it_is_nearly_as_close(two_ranks, trained_model, tmp_path, *graphs)
    assert "torch.compile took" in log and "Graph capturing finished" in log
