"""The flags that doctor writes are SGLang's."""

import argparse

import pytest

from sm12x_plugin.checkpoint import family
from sm12x_plugin.commands.sglang import CLI


@pytest.fixture
def parse(scheduler, monkeypatch):
    from sglang.srt.server_args import ServerArgs

    monkeypatch.setenv("SM12X_PLUGIN", "0")  # Parsing --plugin sets it.
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser.parse_args


@pytest.mark.newest
def test_every_familys_parsers(parse):
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    for *_, name in family._FAMILIES:
        tools, reasoning = CLI.parsers(name)
        found = parse(["--model-path", "a", *tools, *reasoning])
        assert found.tool_call_parser in FunctionCallParser.ToolCallParserEnum
        assert found.reasoning_parser in (None, *ReasoningParser.DetectorMap)


def test_a_later_nodes_flags(parse):
    found = parse(["--model-path", "a", *CLI.on_node(1, 2)])
    assert (found.nnodes, found.node_rank) == (2, 1)
