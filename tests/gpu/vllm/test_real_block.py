"""A published model on the MoE block: its accuracy, and how many of its own drafts it accepts."""

import json

import pytest

from tests.gpu import real_deepseek, real_model
from tests.gpu.serving import ON_OUR_BLOCK, running
from tests.gpu.vllm.server import Vllm, two_ranks

ON = "--plugin", "sm12x"
FLAGS = "--attention-backend", "TRITON_ATTN"
DRAFTS = 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The checkpoint and its judge."""
    folder = tmp_path_factory.mktemp("real") / "model"
    return folder, real_deepseek.write(folder)


def drafting_for_itself(folder, logs):
    """Runs the model as its own drafter, on a stock server and on one with the plugin."""
    drafting = dict(method="draft_model", model=str(folder), num_speculative_tokens=DRAFTS)
    flags = *FLAGS, "--speculative-config", json.dumps(drafting), "--max-num-seqs", "2"
    groups = {
        "stock": [Vllm(folder, logs / "stock.log", *flags)],
        "ours": [Vllm(folder, logs / "ours.log", *flags, *ON)],
    }
    return running(groups)


def test_it_is_as_close_to_float32_as_on_stock(model, tmp_path):
    """Prompts that go in by 16 tokens run on the block, and are the same on every server."""
    folder, judge = model
    flags = *FLAGS, "--max-num-batched-tokens", "16"
    groups = {
        "stock": [Vllm(folder, tmp_path / "stock.log", *flags)],
        "one rank": [Vllm(folder, tmp_path / "one.log", *flags, *ON)],
        "two ranks": two_ranks(folder, tmp_path / "two.log", *flags, *ON),
    }
    texts, errors = [text[:384] for text in judge.texts], {}
    with running(groups) as servers:
        for name, server in servers.items():
            server.wait_until_ready()
            errors[name] = judge.error(texts, server.prompt_scores(texts))
            print(f"{name}: {errors[name]:.4f}")
            real_model.assert_it_answers(server, folder)
    assert max(errors.values()) <= real_model.MOST_ERROR * errors["stock"]
    for name in ("one rank", "two ranks"):
        servers[name].assert_log_shows(ON_OUR_BLOCK)


def test_it_accepts_its_own_drafts_as_often_as_on_stock(model, tmp_path):
    """Two requests at once keep the drafts, and the check of them, within the block's sizes."""
    folder, judge = model
    prompts = [text[at : at + 64] for text in judge.texts for at in range(0, 1024, 256)]
    bodies = [dict(prompt=p, max_tokens=256, temperature=0, ignore_eos=True) for p in prompts]
    accepted = {}
    with drafting_for_itself(folder, tmp_path) as servers:
        for name, server in servers.items():
            server.wait_until_ready()
            server.complete(bodies)
            accepted[name] = server.count_of("accepted") / server.count_of("draft")
        servers["ours"].assert_log_shows(ON_OUR_BLOCK)
    print(f"The share of drafts that were accepted: {accepted}")
    assert accepted["ours"] >= 0.98 * accepted["stock"] > 0.8
