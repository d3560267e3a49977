"""The flags that doctor writes are vLLM's."""

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sm12x_plugin.checkpoint import family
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
