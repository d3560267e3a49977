"""vLLM's MLA decode, compiled for a card that is not here."""

import contextlib
from pathlib import Path
from unittest import mock

import pytest
import torch

from sm12x_plugin.core.worker import Failure, Worker
from tests.engines.processes import plugin

CARD_BYTES = 101_376


def compiled_sizes():
    """The kernel's shared memory, by capability and by whether the plugin is on."""
    import triton
    from vllm.plugins import load_general_plugins

    from sm12x_plugin.bench.tune.compiler import AbsentCard

    load_general_plugins()
    sizes = {}
    for capability in [(12, 0), (9, 0)]:
        triton.runtime.driver.set_active(AbsentCard(capability))
        for enabled in (False, True):
            with plugin(enabled):
                sizes[capability, enabled] = _decode().metadata.shared
    return sizes


def _decode():
    from vllm.v1.attention.ops import triton_decode_attention as attention

    kernel, built = attention._fwd_grouped_kernel_stage1, []
    run = kernel.run

    def only_compile(*args, **kwargs):
        kernel.device_caches.clear()
        built.append(run(*args, **kwargs | {"warmup": True}))

    query, scale = torch.empty(1, 16, 576, dtype=torch.bfloat16), torch.ones(())
    cache = torch.empty(4, 16, 1, 576, dtype=torch.float8_e4m3fn)
    pages, lengths = torch.zeros(1, 16, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    tensors = query, cache, cache[..., :512], torch.empty(1, 16, 4, 513), pages, lengths
    with mock.patch.object(kernel, "run", only_compile):
        attention._decode_grouped_att_m_fwd(*tensors, 4, 1.0, 16, 0.0, scale, scale, is_mla=True)
    return built[0]


@pytest.mark.newest
def test_with_an_fp8_cache_it_fits_sm120_and_other_cards_keep_their_kernel(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "fake_card")
    with contextlib.closing(Worker({"TRITON_INTERPRET": "0"})) as worker:
        sizes = worker.call(compiled_sizes)
    assert not isinstance(sizes, Failure), sizes
    assert sizes[(12, 0), False] > CARD_BYTES >= sizes[(12, 0), True]
    assert sizes[(9, 0), False] == sizes[(9, 0), True]
