"""`--plugin sm12x` and SM12X_PLUGIN=1, from the command line to the workers."""

import inspect
import json
import os
import pickle
import re
import subprocess
import sys

import pytest
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from sm12x_plugin import __version__
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.installer import Installer
from sm12x_plugin.engines.vllm import compat, enable, register
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.engines.vllm.conftest import CARDS
from tests.support.checkpoints import write_config
from tests.support.tunings import record
from tests.support.vllm_layers import chosen


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("model"), "block"))


@pytest.fixture
def configure(model, child_environment, monkeypatch):
    # vLLM inspects the model class in a process of its own.
    monkeypatch.setenv("PYTHONPATH", child_environment["PYTHONPATH"])

    def parse(*flags):
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
        arguments = parser.parse_args(["--model", model, "--skip-tokenizer-init", *flags])
        return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()

    return parse


@pytest.mark.parametrize("flags", [["--plugin", "sm12x"], ["--plugin=sm12x"]])
def test_the_flag_marks_the_config_and_keeps_the_users_own(configure, flags):
    config = configure(*flags, "--additional-config", json.dumps({"mine": 2}))
    assert config.additional_config == {
        "mine": 2,
        "sm12x": {
            "version": __version__,
            "force": False,
            "ops": ["moe", "linear", "mhc", "moe_block", "attention"],
        }
        | {"prefer": [], "disabled": [], "all_reduce": [], "require": False},
    }


def test_the_compile_caches_key_has_this_models_decisions_alone(configure, cache, monkeypatch):
    config, layer = configure("--plugin", "sm12x"), MoeSpec(8, 2, 64, 64)
    factors = getattr(config, "compile_factors", None) or config.compute_hash

    def key_in_a_new_worker():
        cache()
        monkeypatch.setattr(enable, "_carried", None)
        with set_current_vllm_config(config):
            enable.current_options()
        return repr(factors())

    before = key_in_a_new_worker()
    record(layer, compat.ENGINE.identify("triton", "auto"))
    assert key_in_a_new_worker() == before
    enable.note_taken(layer)
    assert repr(factors()) != before


@pytest.mark.skipif(compat.ENGINE.is_among("<0.35"), reason="it has no registry of backends")
def test_naming_the_moe_backend_prefers_our_experts(configure):
    config = configure("--plugin", "sm12x", "--moe-backend", "sm12x")
    assert config.additional_config["sm12x"]["prefer"] == ["moe"]
    assert config.kernel_config.moe_backend == "auto"


def test_without_the_flag_the_config_is_untouched(configure, log):
    assert configure().additional_config == {}
    assert log() == []


def test_the_context_is_fitted_to_the_cache_unless_the_user_chose_one(configure):
    def lengths(*flags):
        model = configure(*flags).model_config
        return model.original_max_model_len, model.max_model_len

    assert lengths() == (None, 4096)
    assert lengths("--max-model-len", "auto") == lengths("--plugin", "sm12x") == (-1, 4096)
    assert lengths("--plugin", "sm12x", "--max-model-len", "512") == (512, 512)


def test_another_plugin_name_is_refused(configure, capsys):
    with pytest.raises(SystemExit):
        configure("--plugin", "sm13x")
    assert "invalid choice: 'sm13x'" in capsys.readouterr().err


def test_an_explicit_backend_is_mentioned(configure, log):
    configure("--plugin", "sm12x", "--moe-backend", "triton")
    assert "sm12x: leaving MoE layers to --moe-backend triton" in log()


def test_a_worker_that_gets_only_the_config_is_enabled(model, configure, monkeypatch):
    """As under Ray, for a config built as `LLM(...)` builds it."""
    with monkeypatch.context() as driver:
        driver.setenv("SM12X_PLUGIN", "1")
        driver.setenv("SM12X_FORCE", "1")
        sent = pickle.dumps(
            EngineArgs(model=model, skip_tokenizer_init=True).create_engine_config()
        )
    assert os.environ["SM12X_PLUGIN"] == "0"
    with set_current_vllm_config(pickle.loads(sent)):
        assert chosen(device=f"cuda:{CARDS.index('9.0')}") == "Sm12xExperts"


def test_registering_again_changes_nothing():
    before = EngineArgs.add_cli_args, EngineArgs.create_engine_config
    register()
    assert (EngineArgs.add_cli_args, EngineArgs.create_engine_config) == before


def test_a_plugin_flag_of_someone_elses_is_left_alone(log):
    parser = FlexibleArgumentParser()
    parser.add_argument("--plugin")
    assert AsyncEngineArgs.add_cli_args(parser).parse_args(["--plugin", "x"]).plugin == "x"
    assert "SM12X_PLUGIN=1" in log()[0]


def test_a_feature_that_is_off_is_reported_once_the_plugin_is_enabled(configure, monkeypatch, log):
    gone = Hook("vllm.platforms.gone:function", (), print, "")
    lost = Feature(compat.ENGINE, "something", (gone,))
    monkeypatch.setattr(enable.installer, "features", [lost])
    monkeypatch.setattr(type(compat.ENGINE), "is_as_tested", lambda _: False)
    configure()
    assert log() == []
    configure("--plugin", "sm12x")
    warnings = [line for line in log() if "feature is off: something" in line]
    assert len(warnings) == 1 and "gone:function has moved" in warnings[0]


def test_a_tested_release_as_published_is_not_searched_for_moved_names(monkeypatch):
    monkeypatch.setattr(type(compat.ENGINE), "why_missing", lambda *_: "it was searched")
    for is_as_tested, reason in ((True, None), (False, "it was searched")):
        monkeypatch.setattr(type(compat.ENGINE), "is_as_tested", lambda _, so=is_as_tested: so)
        monkeypatch.setattr(type(compat.ENGINE), "version", lambda engine: engine.tested[-1])
        assert Installer(lambda *_: None, lambda: True).why_off(enable.SETTINGS) == reason


def test_the_plugins_name_is_a_moe_backend_where_vllm_has_a_registry(configure):
    flags = "--plugin", "sm12x", "--moe-backend", "sm12x"
    if compat.ENGINE.is_among("<0.35"):
        with pytest.raises(SystemExit):
            configure(*flags)
    else:
        with set_current_vllm_config(configure(*flags)):
            assert chosen(moe_backend="sm12x") == "Sm12xExperts"


def test_the_weight_caches_key_tells_the_plugins_layouts_apart(configure, monkeypatch):
    config = configure()
    more = {}
    if "cache_config" in inspect.signature(compat.WeightCacheKey.from_model_config).parameters:
        more["cache_config"] = config.cache_config

    def key(**environment):
        for variable, value in environment.items():
            monkeypatch.setenv(variable, value)
        return compat.WeightCacheKey.from_model_config(config.model_config, 1, 0, **more)

    stock, ours = key(), key(SM12X_PLUGIN="1")
    assert "sm12x" not in stock.vllm_version and stock != ours == key() != key(SM12X_OPS="moe")


@pytest.mark.newest
@pytest.mark.exhaustive
@pytest.mark.parametrize("executor", ["mp", "ray"])
def test_vllm_serve_reaches_its_workers(executor, model, child_environment, tmp_path):
    (tmp_path / "serve.yaml").write_text("plugin: sm12x\n")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--config", tmp_path / "serve.yaml", "--host", "127.0.0.1", "--port", "0"]
    command += ["--skip-tokenizer-init", "--tensor-parallel-size", "2"]
    command += ["--worker-cls", "tests.engines.vllm.probe_worker.ProbeWorker"]
    command += ["--distributed-executor-backend", executor]
    environment = child_environment | {"PROBE_FOLDER": str(tmp_path), "SM12X_ALL_REDUCE": "int8"}
    # A cluster of its own on this machine, whose cards Ray would not find.
    environment |= dict(RAY_ADDRESS="local", RAY_OVERRIDE_RESOURCES='{"GPU": 2}')
    environment |= dict(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    reports = {path.name: path.read_text() for path in tmp_path.glob("rank-*")}
    assert reports == dict.fromkeys(("rank-0", "rank-1"), "int8 Sm12xExperts"), result.stdout
    assert re.search(r"sm12x: plugin \S+ is enabled", result.stdout + result.stderr)
