"""The flags that doctor reads and writes are vLLM's."""

import pytest
from vllm.benchmarks import serve
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sm12x_plugin.engines.command import Load
from sm12x_plugin.engines.vllm import command
from tests.engines import commands


@pytest.fixture
def parser():
    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def test_every_spelling(parser):
    assert set(commands.spellings(command)) <= parser._option_string_actions.keys()


def test_every_models_parsers(parser, monkeypatch):
    for words in commands.parser_flags(command, monkeypatch).values():
        found = parser.parse_args(words)
        assert found.tool_call_parser in (None, *ToolParserManager.list_registered())
        assert found.reasoning_parser in ("", *ReasoningParserManager.list_registered())


def test_each_nodes_command(parser, tmp_path):
    nodes = [parser.parse_args(words[2:]) for words in commands.for_two_sparks("vllm", tmp_path)]
    assert [(n.nnodes, n.node_rank, n.headless) for n in nodes] == [(2, 0, False), (2, 1, True)]


def test_compares_client():
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    flags = "-tp", "2", "--tokenizer-mode", "hf", "--trust-remote-code"
    words = command.client("http://127.0.0.1:1", "a/model", "name", flags, Load(4, 5, 128, 256))
    found = parser.parse_args([*words[3:], "out.json"])
    assert (found.model, found.tokenizer, found.tokenizer_mode) == ("name", "a/model", "hf")
    assert (found.max_concurrency, found.num_prompts, found.random_output_len) == (4, 20, 256)
    assert found.trust_remote_code and found.result_filename == "out.json"
