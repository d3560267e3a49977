"""Tuning files, and the planners' use of them."""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sm12x_plugin.autotune.timing import name_race
from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.formats import FP8_BLOCKS, FP8_STATIC, MXFP4, Layout
from sm12x_plugin.core.tuning import Step, Tuning
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe import api
from sm12x_plugin.ops.moe import plan as moe
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy.decide import Baseline, decide
from sm12x_plugin.policy.options import Options
from sm12x_plugin.runtime.device import describe, device_of
from sm12x_plugin.runtime.schedules import knobs_of
from tests.layers import DEVICE, assert_rows_match, call, exact_case
from tests.support.models import V3_TP8
from tests.support.plans import plan_for, reachable_plans
from tests.support.tunings import OPS, path_here, record

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error:sm12x")]

# As releases wrote them. They are never edited: a new format gets a file of its own.
VERSION_1 = Path(__file__).parents[1] / "common" / "tuning-v1.json"
VERSION_2 = VERSION_1.with_name("tuning-v2.json")
THEIRS = Baseline("Theirs", engine="vllm", backend="auto")
SM120 = describe((12, 0), 188, "3.8.0")


def tuned(shape, *steps):
    return dataclasses.replace(SM120, tuning=Tuning(Path("a file"), {shape.key: steps}))


def test_version_1_opens_whole():
    stored, loaded = json.loads(VERSION_1.read_text()), tuning.load(VERSION_1)
    shapes = [V3_TP8, MoeSpec(256, 6, 4096, 1024, MXFP4), LinearSpec(1024, 4096, groups=4)]
    assert [shape.key for shape in shapes] == list(stored["plans"])
    for shape in shapes:
        (step,) = stored["plans"][shape.key]
        plan = plan_for(shape, step["most_tokens"], dataclasses.replace(SM120, tuning=loaded))
        assert knobs_of(plan).items() >= step["plan"].items()
    (timing,) = loaded.timings
    key = f"{timing.engine} {timing.release} {timing.backend}: {timing.layer} {timing.format}"
    found = {"kernel": timing.kernel, "speedup": timing.engine_speedup}
    assert {key: found} == stored["faster_peers"]


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("moe E=8 k=2 H=64 I=32 block", MoeSpec(8, 2, 64, 32)),
        ("moe E=8 k=2 H=64 I=32 block", MoeSpec(8, 2, 64, 32, FP8_BLOCKS[32, 32])),
        ("moe E=8 k=2 H=64 I=32 static", MoeSpec(8, 2, 64, 32, FP8_STATIC)),
        ("moe E=8 k=2 H=64 I=32 mxfp4", MoeSpec(8, 2, 64, 32, MXFP4)),
        ("linear N=256 K=512 blocks=64x64", LinearSpec(256, 512, FP8_BLOCKS[64, 64])),
    ],
)
def test_a_finding_of_version_1_still_decides_its_layer_after_a_save(name, layer, tmp_path):
    old = "moe E=8 k=2 H=4096 I=14336 block"
    (path := tmp_path / "old.json").write_bytes(edited(old, name))
    before = tuning.load.__wrapped__(path)
    tuning.save_plans(path, {})
    after = tuning.load(path)
    assert json.loads(path.read_text())["version"] == 2
    assert (after.plans, after.timings) == (before.plans, before.timings)
    theirs = Baseline(None, False, requantizes=False, engine="vllm", backend="auto")
    choice = decide(layer, Card((12, 0)), Options(False, OPS), theirs, after.timings)
    assert not choice.takes and "TritonExperts was 1.08x as fast" in choice.why


def test_version_2_opens_whole_and_is_saved_as_it_was_read():
    loaded = tuning.load(VERSION_2)
    tuning.save_plans(path := path_here(), loaded.plans)
    tuning.save_race(path, MoeSpec(256, 6, 4096, 1024, MXFP4), *loaded.timings)
    saved, stored = (json.loads(file.read_text()) for file in (path, VERSION_2))
    stored["timings"][0] |= {"shared": False, "plugin": ""}
    assert saved == stored


def test_the_fingerprint_changes_only_with_a_timing_that_decides_a_layout():
    def fingerprint():
        tuning.load.cache_clear()
        return tuning.fingerprint()

    empty = fingerprint()
    tuning.save_plans(path_here(), {"a layer": []})
    for layer in (LinearSpec(128, 128), V3_TP8):
        record(layer, THEIRS._replace(backend="triton", layout=Layout.AS_LOADED))
    assert fingerprint() == empty
    record(V3_TP8, THEIRS)
    slower = fingerprint()
    record(V3_TP8, THEIRS, (0.5, 0.5))
    faster = fingerprint()
    record(LinearSpec(128, 128), THEIRS)
    assert len({empty, slower, faster, fingerprint()}) == 4


def test_each_kind_of_card_and_each_triton_has_a_file(monkeypatch):
    keys = [((12, 0), 188, "3.8.0"), ((12, 1), 188, "3.8.0"), ((12, 0), 170, "3.8.0")]
    assert len({tuning.path_for(*key) for key in [*keys, ((12, 0), 188, "3.9.0")]}) == 4
    monkeypatch.delenv("SM12X_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert tuning.path_for(*keys[0]) == Path("/caches/sm12x-plugin/sm120-188sm-triton3.8.0.json")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert settings.cache_folder() == Path.home() / ".cache" / "sm12x-plugin"


def test_saves_at_once_lose_nothing_and_a_timing_can_be_withdrawn():
    path, layers = path_here(), [LinearSpec(n, 128) for n in range(1, 9)]

    def save(layer):
        tuning.save_plans(path, {layer.key: []})
        record(layer, THEIRS, path=path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, layers))
    tuning.save_race(path, layers[0], tuning.Race(**name_race(layers[0], THEIRS)))
    loaded, keys = tuning.load.__wrapped__(path), [layer.key for layer in layers]
    assert sorted(loaded.plans) == keys
    assert sorted(timing.layer for timing in loaded.timings) == keys[1:]


def test_a_save_that_fails_leaves_the_old_file(monkeypatch):
    tuning.save_plans(path := path_here(), {"old": []})
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError):
        tuning.save_plans(path, {"new": []})
    assert path.read_bytes() == before


def test_releases_that_share_a_file_keep_each_others_timings(monkeypatch):
    def stored():
        return [(t.release, t.plugin, t.engine_speedup) for t in tuning.read(path_here()).timings]

    build = tuning.plugin_build()
    for release, ratio in (("1", 2), ("2", 3), ("1", 4)):
        record(V3_TP8, THEIRS._replace(release=release), (ratio, ratio))
    monkeypatch.setattr(tuning, "__version__", "9")
    record(V3_TP8, THEIRS._replace(release="2"), (5, 5))
    assert stored() == [("2", build, 3), ("1", build, 4), ("2", "9", 5)]
    for nightly in range(20):
        record(V3_TP8, THEIRS._replace(release=f"dev{nightly}"))
    assert [release for release, *_ in stored()] == [f"dev{n}" for n in range(4, 20)]


def test_a_save_keeps_the_files_mode():
    tuning.save_plans(path := path_here(), {})
    path.chmod(0o640)
    record(V3_TP8, THEIRS)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_nothing_in_a_users_cache_that_the_user_does_not_own(tmp_path):
    os.chown(tmp_path, 1234, 5678)
    tuning.check_writable(path := path_here())
    tuning.save_plans(path, {})
    assert {(each.stat().st_uid, each.stat().st_gid) for each in tmp_path.rglob("*")} == {
        (1234, 5678)
    }
    os.chown(path, 4321, 8765)
    record(V3_TP8, THEIRS)
    assert (path.stat().st_uid, path.stat().st_gid) == (4321, 8765)


def test_a_lock_that_cannot_be_taken_shows_before_anything_is_timed():
    path_here().with_suffix(".lock").mkdir(parents=True)
    with pytest.raises(OSError):
        tuning.check_writable(path_here())


def edited(old, new, file=VERSION_1):
    text = file.read_text()
    assert old in text
    return text.replace(old, new).encode()


DAMAGED = {
    "empty": b"",
    "cut short": VERSION_1.read_bytes()[:700],
    "not text": b"\xff\xfe\x00\xd8" * 9,
    "a list": b"[]",
    "too deep": b"[" * 100_000,
    "no version": edited('"version": 1,', ""),
}
ONE_BAD_ENTRY = {
    "a quoted number": edited('"gate_up.n": 32', '"gate_up.n": "32"'),
    "a fraction": edited('"parts": 3', '"parts": 3.5'),
    "a range that runs backwards": edited('"fewest_tokens": 33', '"fewest_tokens": 333'),
    "a speed-up of NaN": edited("1.08", "NaN"),
    "a time of zero": edited("25.0", "0", VERSION_2),
    "a time left out": edited("25.0, ", "", VERSION_2),
    "sizes out of order": edited("[1, 64]", "[64, 1]", VERSION_2),
    "no backend": edited('"backend": "auto",', "", VERSION_2),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_ignored_with_a_warning_and_then_kept_aside(damage):
    tuning.check_writable(path := path_here())
    tuning.load.cache_clear()
    path.write_bytes(DAMAGED[damage])
    with pytest.warns(UserWarning, match=f"ignoring the tuning file .*{path.stem}"):
        assert device_of(DEVICE).tuning is tuning.UNTUNED
    with pytest.warns(UserWarning, match="damaged tuning file is now"):
        tuning.save_plans(path, {"new": []})
    assert [kept.read_bytes() for kept in path.parent.glob("*.damaged")] == [DAMAGED[damage]]
    assert json.loads(path.read_text())["plans"] == {"new": []}


def count(found):
    return len(found.timings) + sum(map(len, found.plans.values()))


@pytest.mark.parametrize("damage", ONE_BAD_ENTRY)
def test_a_bad_entry_costs_only_itself_and_survives_a_save(damage, tmp_path):
    (path := tmp_path / "edited.json").write_bytes(text := ONE_BAD_ENTRY[damage])
    whole = tuning.read(VERSION_1 if b"faster_peers" in text else VERSION_2)
    for _ in ("before a save", "after it"):
        with pytest.warns(UserWarning, match="ignoring an entry of .*edited.json") as warned:
            found = tuning.read(path)
        assert 0 < count(found) == count(whole) - len(warned)
        tuning.save_plans(path, {})


def test_a_save_keeps_a_users_keys_and_link(tmp_path):
    kept = tmp_path / "in version control.json"
    kept.write_bytes(edited('"version": 1,', '"version": 1, "note": "from the rack",'))
    (link := tmp_path / "link.json").symlink_to(kept)
    tuning.save_plans(link, {"new": []})
    content = json.loads(kept.read_text())
    assert link.is_symlink() and content["note"] == "from the rack" and len(content["plans"]) == 4


def test_new_plans_withdraw_their_layers_times():
    steps = {V3_TP8.key: [Step(1, 1, {})]}
    record(V3_TP8, THEIRS)
    tuning.save_plans(path := path_here(), steps)
    assert not tuning.read(path).timings
    record(V3_TP8, THEIRS)
    tuning.save_plans(path, steps)
    assert tuning.read(path).timings


@pytest.mark.parametrize("other", [((12, 0), 188, "3.8.1"), ((12, 0), 170, "3.8.0")])
def test_a_file_for_nearly_this_card_is_not_passed_over_in_silence(other):
    tuned, here = tuning.path_for((12, 0), 188, "3.8.0"), tuning.path_for(*other)
    tuning.save_plans(tuned, {"a layer": []})
    record(V3_TP8, THEIRS, path=here)
    assert f"{tuned} is not used" in tuning.why_unused(here)
    assert not tuning.why_unused(tuned)
    assert not tuning.why_unused(tuning.path_for((12, 1), 48, "3.8.0"))


def test_a_later_releases_file_is_neither_used_nor_overwritten(tmp_path):
    (path := tmp_path / "later.json").write_bytes(later := edited('"version": 1', '"version": 3'))
    with pytest.warns(UserWarning, match="needs a later release"):
        assert tuning.load(path) is tuning.UNTUNED
    with pytest.raises(tuning.NewerFormatError):
        tuning.save_plans(path, {})
    assert path.read_bytes() == later


@pytest.mark.parametrize("ranges", [[(1, 1)], [(3, 8), (9, 32)], [(10, 5000)], [(2049, 2**24)]])
def test_a_tuned_plan_serves_its_range_and_no_other(ranges):
    plan = plan_for(V3_TP8, 64, SM120)._replace(registers=200)
    device = tuned(V3_TP8, *(Step(*bounds, knobs_of(plan)) for bounds in ranges))
    for tokens in [*range(1, 5002), 2**24]:
        inside = any(fewest <= tokens <= most for fewest, most in ranges)
        expected = plan if inside else plan_for(V3_TP8, tokens, SM120)
        assert plan_for(V3_TP8, tokens, device) == expected, tokens
    assert reachable_plans(V3_TP8, device).count(plan) == 1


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
    knobs = knobs_of(plan_for(V3_TP8, 1 if "decode" in changes else tokens, SM120)) | changes
    with pytest.warns(UserWarning, match="ignoring the plans for moe E=256 .* in a file"):
        schedule = moe.schedule(V3_TP8, tuned(V3_TP8, Step(1, tokens, knobs)))
    assert schedule == moe.schedule(V3_TP8, SM120)


def test_the_op_runs_a_tuned_plan_from_the_next_start(cache, monkeypatch):
    layer, batch = exact_case(MoeSpec(4, 2, 128, 32), "block", 3)
    planned = plan_for(layer.spec(2), 3, device_of(DEVICE))
    plan = planned._replace(down=planned.down._replace(n=32))
    tuning.save_plans(path_here(), {layer.spec(2).key: [Step(3, 8, knobs_of(plan))]})
    ran, execute = [], api.execute
    monkeypatch.setattr(api, "execute", lambda *args: ran.append(args[-1]) or execute(*args))
    call(layer, batch)
    cache()
    assert_rows_match(call(layer, batch), reference_moe(layer, batch))
    assert ran == [planned, plan]
