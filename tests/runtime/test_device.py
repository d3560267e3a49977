from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.runtime import device

describe_cuda = device.device_of.__wrapped__


@pytest.fixture
def cards(monkeypatch):
    """A list of (name, capability) that stands in for the machine's GPUs."""
    installed = []

    def properties(which):
        name, (major, minor) = installed[which.index]
        return SimpleNamespace(
            name=name, major=major, minor=minor, multi_processor_count=188, L2_cache_size=2**27
        )

    monkeypatch.setattr(device, "interpreting", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    return installed


@pytest.mark.parametrize(
    ("capability", "version", "scaled", "overlap"),
    [
        ((12, 0), "3.6.0", True, True),
        ((12, 1), "3.7.1", False, True),
        ((12, 1), "3.8.0rc1", True, True),
        ((12, 1), "3.10.0+git1234", True, True),
        ((10, 0), "3.8.0", False, True),
        ((9, 0), "3.8.0", False, True),
        ((8, 9), "3.8.0", False, False),
    ],
)
def test_features(capability, version, scaled, overlap):
    described = device.describe(capability, 48, version)
    assert (described.block_scaled_mma, described.dependent_launch) == (scaled, overlap)


def test_the_name_of_a_card_does_not_matter(cards):
    cards += [("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0)), ("Graphics", (12, 0))]
    assert describe_cuda(torch.device("cuda:0")) == describe_cuda(torch.device("cuda:1"))


@pytest.mark.parametrize("old", [0, 1])
def test_each_of_two_different_cards_is_judged_by_itself(cards, old):
    cards.append(("new", (12, 0)))
    cards.insert(old, ("old", (8, 6)))
    assert describe_cuda(torch.device("cuda", 1 - old)).capability == (12, 0)
    with pytest.raises(ValueError, match=r"capability 8\.6; expected 8\.9"):
        describe_cuda(torch.device("cuda", old))


def test_an_old_triton_on_sm_121_is_named_in_a_warning(cards, monkeypatch):
    cards.append(("GB10", (12, 1)))
    monkeypatch.setattr(device.triton, "__version__", "3.7.1")
    with pytest.warns(UserWarning, match=r"Triton 3\.7\.1"):
        assert not describe_cuda(torch.device("cuda:0")).block_scaled_mma


def test_cpu_tensors_need_the_interpreter(cards):
    with pytest.raises(ValueError, match=r"x is on cpu.*TRITON_INTERPRET=1"):
        describe_cuda(torch.device("cpu"))
