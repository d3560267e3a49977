"""Tuning files, and the planners' use of them."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.tuning import FasterPeer, Step, Tuning
from sm12x_plugin.linear import args as linear_call
from sm12x_plugin.linear import plan as linear
from sm12x_plugin.moe import api
from sm12x_plugin.moe import plan as moe
from sm12x_plugin.moe.args import Shape
from sm12x_plugin.moe.reference import reference_moe
from sm12x_plugin.runtime.device import describe, device_of
from sm12x_plugin.runtime.schedules import knobs_of
from tests.layers import DEVICE, assert_rows_match, call, exact_case
from tests.support.models import V3_TP8
from tests.support.tunings import path_here

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error:sm12x")]

# As a release wrote it. It is never edited: a new format gets a file of its own.
VERSION_1 = Path(__file__).parents[1] / "common" / "tuning-v1.json"
SM120 = describe((12, 0), 188, "3.8.0")


def tuned(shape, *steps):
    return dataclasses.replace(SM120, tuning=Tuning(Path("a file"), {shape.name: steps}))


def test_version_1_opens_whole():
    stored, loaded = json.loads(VERSION_1.read_text()), tuning.load(VERSION_1)
    shapes = [
        (moe, V3_TP8._replace(block=(128, 128))),
        (moe, Shape(256, 6, 4096, 1024, (1, 32), packed=True)),
        (linear, linear_call.Shape(1024, 4096, groups=4)),
    ]
    assert [shape.name for _, shape in shapes] == list(stored["plans"])
    for planner, shape in shapes:
        (step,) = stored["plans"][shape.name]
        device = dataclasses.replace(SM120, tuning=loaded)
        plan = planner.plan_for(shape, step["most_tokens"], device)
        assert knobs_of(plan).items() >= step["plan"].items()
    key = "vllm 0.35.0 auto: moe E=8 k=2 H=4096 I=14336 block"
    assert loaded.faster_peers == {key: ("TritonExperts", 1.08)}


def test_what_is_saved_is_what_was_read():
    loaded = tuning.load(VERSION_1)
    tuning.save(path_here(), loaded.plans, loaded.faster_peers)
    assert json.loads(path_here().read_text()) == json.loads(VERSION_1.read_text())


def test_each_kind_of_card_and_each_triton_has_a_file(monkeypatch):
    keys = [((12, 0), 188, "3.8.0"), ((12, 1), 188, "3.8.0"), ((12, 0), 170, "3.8.0")]
    assert len({tuning.path_for(*key) for key in [*keys, ((12, 0), 188, "3.9.0")]}) == 4
    monkeypatch.delenv("SM12X_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert tuning.path_for(*keys[0]) == Path("/caches/sm12x-plugin/sm120-188sm-triton3.8.0.json")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert settings.cache_folder() == Path.home() / ".cache" / "sm12x-plugin"


def test_saves_at_once_lose_nothing_and_a_peer_can_be_withdrawn():
    path, peer = path_here(), FasterPeer("Theirs", 1.5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: tuning.save(path, {name: []}, {name: peer}), "abcdefgh"))
    tuning.save(path, {}, {"a": None})
    tuning.load.cache_clear()
    assert set(tuning.load(path).plans) == set("abcdefgh")
    assert tuning.load(path).faster_peers == dict.fromkeys("bcdefgh", peer)


def test_a_save_that_fails_leaves_the_old_file(monkeypatch):
    tuning.save(path := path_here(), {"old": []}, {})
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError):
        tuning.save(path, {"new": []}, {})
    assert path.read_bytes() == before


def edited(old, new):
    text = VERSION_1.read_text()
    assert old in text
    return text.replace(old, new).encode()


DAMAGED = {
    "empty": b"",
    "cut short": VERSION_1.read_bytes()[:700],
    "not text": b"\xff\xfe\x00\xd8" * 9,
    "a list": b"[]",
    "too deep": b"[" * 100_000,
    "no version": edited('"version": 1,', ""),
    "a quoted number": edited('"gate_up.n": 32', '"gate_up.n": "32"'),
    "a fraction": edited('"parts": 3', '"parts": 3.5'),
    "a range that runs backwards": edited('"fewest_tokens": 33', '"fewest_tokens": 333'),
    "a speed-up of NaN": edited("1.08", "NaN"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_ignored_with_a_warning_and_then_kept_aside(damage):
    tuning.check_writable(path := path_here())
    tuning.load.cache_clear()
    path.write_bytes(DAMAGED[damage])
    with pytest.warns(UserWarning, match=f"ignoring the tuning file .*{path.stem}"):
        assert device_of(DEVICE).tuning is tuning.UNTUNED
    with pytest.warns(UserWarning, match="damaged tuning file is now"):
        tuning.save(path, {"new": []}, {})
    assert [kept.read_bytes() for kept in path.parent.glob("*.damaged")] == [DAMAGED[damage]]
    assert json.loads(path.read_text())["plans"] == {"new": []}


def test_a_later_releases_file_is_neither_used_nor_overwritten(tmp_path):
    (path := tmp_path / "later.json").write_bytes(later := edited('"version": 1', '"version": 2'))
    with pytest.warns(UserWarning, match="needs a later release"):
        assert tuning.load(path) is tuning.UNTUNED
    with pytest.raises(tuning.NewerFormatError):
        tuning.save(path, {}, {})
    assert path.read_bytes() == later


@pytest.mark.parametrize("ranges", [[(1, 1)], [(3, 8), (9, 32)], [(10, 5000)], [(2049, 2**24)]])
def test_a_tuned_plan_serves_its_range_and_no_other(ranges):
    plan = moe.plan_for(V3_TP8, 64, SM120)._replace(registers=200)
    device = tuned(V3_TP8, *(Step(*bounds, knobs_of(plan)) for bounds in ranges))
    for tokens in [*range(1, 5002), 2**24]:
        inside = any(fewest <= tokens <= most for fewest, most in ranges)
        expected = plan if inside else moe.plan_for(V3_TP8, tokens, SM120)
        assert moe.plan_for(V3_TP8, tokens, device) == expected, tokens
    assert moe.reachable_plans(V3_TP8, device).count(plan) == 1


def test_every_plan_below_a_limit_is_reachable_though_one_comes_twice():
    shape = linear_call.Shape(512, 7168)
    plan = linear.plan_for(shape, 8, SM120)._replace(stages=2)
    assert plan in linear.reachable_plans(shape, tuned(shape, Step(3, 8, knobs_of(plan))), 16)


@pytest.mark.parametrize(
    ("tokens", "changes"),
    [
        (1024, {"gate_up.sweep": 2}),
        (1024, {"down.early": 1}),
        (1, {"gate_up.early": 1}),
        (1, {"down.m": 4}),  # It would drop routes.
        (2**22, {"decode": True}),
        (64, {"gate_up.n": 48}),
        (64, {"gate_up.groups": 4}),
        (64, {"gate_up.m": None}),
        (64, {"gate_up.sweep": True}),
        (64, {"registers": 0}),
        (64, {"gate_up.tma": 1}),
    ],
    ids=str,
)
def test_a_plan_that_the_kernels_cannot_run_is_ignored_with_a_warning(tokens, changes):
    knobs = knobs_of(moe.plan_for(V3_TP8, 1 if "decode" in changes else tokens, SM120)) | changes
    with pytest.warns(UserWarning, match="ignoring the plans for moe E=256 .* in a file"):
        schedule = moe.schedule(V3_TP8, tuned(V3_TP8, Step(1, tokens, knobs)))
    assert schedule == moe.schedule(V3_TP8, SM120)


def test_the_op_runs_a_tuned_plan_from_the_next_start(cache, monkeypatch):
    layer, batch = exact_case(Shape(4, 2, 128, 32), "block", 3)
    planned = moe.plan_for(layer.shape(2), 3, device_of(DEVICE))
    plan = planned._replace(down=planned.down._replace(n=32))
    tuning.save(path_here(), {layer.shape(2).name: [Step(3, 8, knobs_of(plan))]}, {})
    ran, execute = [], api.execute
    monkeypatch.setattr(api, "execute", lambda *args: ran.append(args[-1]) or execute(*args))
    call(layer, batch)
    cache()
    assert_rows_match(call(layer, batch), reference_moe(layer, batch))
    assert ran == [planned, plan]
