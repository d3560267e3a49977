"""What a scheduler reports once it has warmed up: on SGLang's own `/metrics`, and by failing."""

import os
import re
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.engines.sglang.conftest import on_card
from tests.formats import write_format
from tests.support.ranks import on_ranks


def run_a_layer(hidden=64):
    from sm12x_plugin.autotune.bind import try_run
    from sm12x_plugin.engines.sglang.compat import ENGINE
    from sm12x_plugin.ops.mhc.op import reference_mhc
    from sm12x_plugin.ops.mhc.spec import MhcSpec
    from tests.support.mhc import case

    spec, baseline = MhcSpec(hidden), ENGINE.baseline("mhc", "unquantized", "tilelang")
    try_run(ENGINE.server, spec, *case(spec, 1), baseline, reference_mhc)


def _scrape(model):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from tests.support.sglang_launches import become_scheduler

    become_scheduler(model, "--enable-metrics")
    from sglang.srt.entrypoints.http_server import add_prometheus_middleware
    from sglang.srt.managers.scheduler import Scheduler

    from sm12x_plugin.engines.sglang.server import SERVER

    def serve(rank):
        os.environ["SM12X_PLUGIN"] = "1"
        SERVER.process_group = lambda: None
        Scheduler.get_init_info(mock.MagicMock())
        run_a_layer(64 if rank else 96)  # Without graphs, layers are bound after the warm-up.

    import tests.support.mhc  # noqa: F401  It clears the plugin's variables as it is imported.

    on_ranks(2, serve)
    add_prometheus_middleware(app := FastAPI())
    with TestClient(app) as client:
        return re.findall(r"(?m)^sm12x_.*", client.get("/metrics").text)


@pytest.mark.newest
def test_the_metrics_show_each_rank(tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    model = write_format(tmp_path, "block")
    lines = on_card("12.0", _scrape, model, PROMETHEUS_MULTIPROC_DIR=str(folder))
    layer = "mhc H=64 in unquantized"
    assert {
        f'sm12x_kernel{{kernel="sm12x",layer="{layer}",rank="1",tokens="1 to 128"}} 1.0',
        'sm12x_declined_layers{rank="0"} 1.0',
        'sm12x_declined_layers{rank="1"} 0.0',
    } <= set(lines)
    assert sum(line.startswith("sm12x_info") for line in lines) == 2


@pytest.mark.parametrize("hidden", [64, 96])
@pytest.mark.parametrize("graphs", ["full", "disabled"])
def test_a_requirement_is_judged_once_the_layers_have_run(graphs, hidden, enabled, monkeypatch):
    from sm12x_plugin.engines.sglang import compat, enable

    class Scheduler:
        def run_batch(self):
            run_a_layer(hidden)

    def start():
        if graphs == "full":
            run_a_layer(hidden)
        enable._after_warm_up(scheduler := Scheduler())
        scheduler.run_batch()
        assert not vars(scheduler)

    monkeypatch.setenv("SM12X_REQUIRE", "1")
    monkeypatch.setattr(compat.ENGINE.server, "layers", {})
    config = compat.get_exec().graph.cuda_graph_config
    with mock.patch.object(config, "decode", SimpleNamespace(backend=graphs, bs=[1])):
        if hidden == 64:
            start()
        else:
            with pytest.raises(RuntimeError, match="SM12X_REQUIRE is set"):
                start()
