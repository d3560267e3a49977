"""The flags that doctor reads and writes are SGLang's."""

import argparse
import importlib

import pytest

from sm12x_plugin.engines.command import Load
from sm12x_plugin.engines.sglang import command
from tests.engines import commands


@pytest.fixture
def parse(scheduler, monkeypatch):
    from sglang.srt.server_args import ServerArgs

    monkeypatch.setenv("SM12X_PLUGIN", "0")  # Parsing --plugin sets it.
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser.parse_args


def test_every_spelling(parse):
    values = {"--kv-cache-dtype": ["fp8_e4m3"], "--trust-remote-code": []}
    for flag in commands.spellings(command):
        plain = ["--model-path", "a"]
        assert parse([*plain, flag, *values.get(flag, ["2"])]) != parse(plain)


def test_every_models_parsers(parse, monkeypatch):
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    for words in commands.parser_flags(command, monkeypatch).values():
        found = parse(["--model-path", "a", *words])
        assert found.tool_call_parser in (None, *FunctionCallParser.ToolCallParserEnum)
        assert found.reasoning_parser in (None, *ReasoningParser.DetectorMap)


def test_each_nodes_command(parse, tmp_path):
    nodes = [parse(words[2:]) for words in commands.for_two_sparks("sglang", tmp_path)]
    assert [(node.nnodes, node.node_rank) for node in nodes] == [(2, 0), (2, 1)]


def test_compares_client(monkeypatch):
    load = Load(4, 5, 128, 256)
    name, *words = command.client("http://127.0.0.1:1", "a/model", "name", ["--tp", "2"], load)
    client, runs = importlib.import_module(name), []
    monkeypatch.setattr(client, "run_benchmark", runs.append)
    monkeypatch.setattr("sys.argv", [name, *words, "out.json"])
    client.cli_main()
    (found,) = runs
    assert (found.max_concurrency, found.num_prompts, found.random_output_len) == (4, 20, 256)
    assert (found.tokenizer, found.output_file, found.output_details) == (
        "a/model",
        "out.json",
        True,
    )
