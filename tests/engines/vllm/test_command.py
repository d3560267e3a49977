"""The flags that doctor writes are vLLM's."""

import pytest
from vllm.benchmarks import serve
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sm12x_plugin.checkpoint import family
from sm12x_plugin.commands.base import Load
from sm12x_plugin.commands.vllm import CLI


@pytest.fixture
def parser():
    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


@pytest.mark.newest
def test_every_familys_parsers(parser):
    for *_, name in family._FAMILIES:
        tools, reasoning = CLI.parsers(name)
        found = parser.parse_args([*tools, *reasoning])
        assert found.tool_call_parser in ToolParserManager.list_registered()
        assert found.reasoning_parser in ("", *ReasoningParserManager.list_registered())


def test_a_later_nodes_flags(parser):
    found = parser.parse_args(list(CLI.on_node(1, 2)))
    assert (found.nnodes, found.node_rank, found.headless) == (2, 1, True)


def test_compares_client():
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    flags = "-tp", "2", "--tokenizer-mode", "hf", "--trust-remote-code"
    words = CLI.client("http://127.0.0.1:1", "a/model", "name", flags, Load(4, 5, 128, 256))
    found = parser.parse_args([*words[3:], "out.json"])
    assert (found.model, found.tokenizer, found.tokenizer_mode) == ("name", "a/model", "hf")
    assert (found.max_concurrency, found.num_prompts, found.random_output_len) == (4, 20, 256)
    assert found.trust_remote_code and found.result_filename == "out.json"
