"""A trained model in vLLM's default compile mode, against float32 transformers."""

import pytest

from tests.gpu import trained
from tests.gpu.judge import MOST_ERROR
from tests.gpu.serving import ON_OUR_BLOCK, running
from tests.gpu.vllm.server import Vllm, two_ranks

ON = "--plugin", "sm12x"


@pytest.fixture(scope="module")
def servers(trained_model, tmp_path_factory):
    """All start at once, as each takes minutes to compile."""
    model, root = trained_model, tmp_path_factory.mktemp("servers")
    faulty = trained.with_a_fault(model, root / "faulty")
    groups = {
        "stock": [Vllm(model, root / "stock.log")],
        "one rank": [Vllm(model, root / "one.log", *ON)],
        "faulty": [Vllm(faulty, root / "faulty.log", *ON)],
        "tensor parallel": two_ranks(model, root / "tp.log", *ON),
        "expert parallel": two_ranks(model, root / "ep.log", *ON, "--enable-expert-parallel"),
    }
    with running(groups) as first:
        yield first


@pytest.fixture(scope="module")
def ratios(servers, trained_model):
    return trained.judge(trained_model).ratios_to_stock(servers)


@pytest.mark.parametrize("name", ["one rank", "tensor parallel", "expert parallel"])
def test_the_plugin_is_as_close_to_float32_as_stock(servers, ratios, name):
    assert max(ratios(name)) <= MOST_ERROR
    experts = "E=16" if name == "expert parallel" else "E=32"
    servers[name].assert_log_shows(
        "torch.compile took",
        f"{experts}.* runs on the plugin's kernels",
        ON_OUR_BLOCK,
    )
    assert "Sm12x" not in servers["stock"].log.read_text()


def test_a_planted_fault_fails_that_test(ratios):
    assert min(ratios("faulty")) > MOST_ERROR
