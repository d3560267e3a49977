"""`--plugin sm12x`, from both of SGLang's commands to a spawned child."""

import json
import subprocess
import sys

import pytest

from sm12x_plugin.engines import hooks
from sm12x_plugin.engines.sglang import all_hooks, registry
from tests.formats import write_format


@pytest.mark.parametrize("command", ["serve", "launch_server"])
def test_the_flag_reaches_a_spawned_child(command, child_environment, tmp_path):
    arguments = ["--model-path", write_format(tmp_path, "block"), "--plugin", "sm12x"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.engines.sglang.probe_server", command, *arguments],
        env=child_environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    reports = [line for line in result.stdout.splitlines() if line.startswith('{"child"')]
    assert list(map(json.loads, reports)) == [{"child": "ran the plugin's kernels"}], result.stderr
    assert "is enabled" in result.stderr and "not supported, as" not in result.stderr


def test_every_hook_finds_its_target(scheduler):
    assert {hooks.status(hook).state for hook in all_hooks()} == {"active"}


def test_a_hook_that_did_not_take_is_reported(scheduler, log, monkeypatch):
    from sglang.srt.plugins.hook_registry import HookRegistry

    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    broken = [
        hooks.Hook("sglang.srt.server_args:ServerArgs.gone", (), print, "one"),
        hooks.Hook("sglang.srt.gone:function", (), print, "two"),
        # Never applied: `load_plugins` has already run.
        hooks.Hook("sglang.srt.server_args:prepare_server_args", (), print, "three"),
    ]
    for hook in broken:
        registry.register(hook)
    registry.report_hooks_that_did_not_take(*all_hooks(), *broken)
    assert [line.rpartition("Lost: ")[2] for line in log()] == ["one", "two", "three"]
