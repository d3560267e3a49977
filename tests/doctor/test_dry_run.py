"""The parts of a dry run that need no engine."""

import pytest
import torch

from sm12x_plugin.doctor.dry_run import errors, tensors
from sm12x_plugin.doctor.dry_run.outcome import Step


def test_a_cards_tensors_are_counted_where_they_are_and_take_no_memory():
    def held():
        return [tensors.bytes_in(place) for place in (tensors.CARD, tensors.HOST)]

    before = held()
    with tensors.OnMeta():
        with torch.device("cuda"):
            weight = torch.nn.Parameter(torch.empty(2**38, dtype=torch.bfloat16))
        view, later = weight.data[5:], torch.empty(2**40, device="meta")
        table = torch.zeros(2**39, dtype=torch.uint8, device="cpu", pin_memory=True)
        assert [t.device.type for t in (view, later, table)] == ["cuda", "meta", "cpu"]
        assert [now - then for now, then in zip(held(), before, strict=True)] == [2**39, 2**39]
        weight.data = weight.data.cpu()
        del view
        assert [now - then for now, then in zip(held(), before, strict=True)] == [0, 2**40]


def test_values_are_those_of_a_healthy_checkpoint_and_shapes_are_still_checked():
    with tensors.OnMeta() as mode:
        scales = torch.empty(4, device="cuda")
        assert not scales.isnan().any() and (scales > 0).all() and scales.max().item() == 1
        assert mode.inventions == 3
        with pytest.raises(RuntimeError) as caught:
            scales.copy_(torch.empty(5, device="cuda"))
    assert errors.is_refusal(caught.value, Step.LOAD)
    assert not errors.is_refusal(caught.value, Step.BUILD)


@pytest.mark.parametrize(
    ("code", "step", "is_refusal"),
    [
        ("raise ValueError('64 heads')", Step.BUILD, True),
        ("assert 64 % 3 == 0", Step.BUILD, True),
        ("{}['mtp.0.main_norm.weight']", Step.LOAD, True),
        ("torch.bf16", Step.CONFIG, True),
        ("raise ValueError('64 heads')", Step.IMPORT, False),
        ("from sm12x_plugin.engines.vllm import compat; compat.Moved", Step.CONFIG, False),
        ("None.stream", Step.BUILD, False),
        ("import no_such_binary", Step.CONFIG, False),
        ("torch.empty(1, device='meta').item()", Step.BUILD, False),
        ("raise ValueError('no kernel') from ImportError('libcuda')", Step.BUILD, False),
        ("raise RuntimeError('Found no NVIDIA driver')", Step.CONFIG, False),
    ],
)
def test_only_what_a_real_start_would_meet_is_a_refusal(code, step, is_refusal):
    with pytest.raises(Exception) as caught:
        exec(code, {"__name__": "vllm.config", "torch": torch})
    assert errors.failure_of(caught.value, step).is_refusal is is_refusal
