"""`sm12x check --links`, on processes that hang, crash and return wrong data."""

import json
import os
import time
from unittest import mock

import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.comm import launcher, result, topology
from tests.support import fake_links

NO_P2P = {"NCCL_P2P_DISABLE": "1"}
FOUR = 0, 1, 2, 3
PCIE = fake_links.SET_BY_THE_PLUGIN[-1]


@pytest.fixture
def cards(monkeypatch, tmp_path):
    return lambda trouble="": fake_links.install(monkeypatch, tmp_path, trouble)


def assert_gone(processes):
    assert processes
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize(
    ("trouble", "verdict", "variables", "problem"),
    [
        ("", "sound", {}, None),
        ("no peers", "absent", {}, None),
        ("copy:hangs", "broken", NO_P2P, "from card 0 to card 2: it did not finish in 1 s"),
        ("copy:7 words arrived wrong", "broken", NO_P2P, "7 words arrived wrong"),
        ("direct:hangs", "broken", NO_P2P, "the all-reduce: it did not finish"),
        ("direct:crashes", "broken", NO_P2P, "its process died, with status 139"),
        ("direct host:crashes", "broken", NO_P2P | {"NCCL_SHM_DISABLE": "1"}, "died"),
        ("direct host net:no route", "unusable", {}, "no route"),
    ],
)
def test_each_trouble_gets_its_advice_in_time(trouble, verdict, variables, problem, cards, capsys):
    processes, start = cards(trouble), time.monotonic()
    assert main(["check", "--links", "--json"]) == bool(problem)
    assert time.monotonic() - start < 30
    found = json.loads(capsys.readouterr().out)
    assert (found["verdict"], found["variables"]) == (verdict, variables)
    assert found["flags"] == ["--disable-custom-all-reduce"] * bool(variables)
    assert problem in found["problems"][0] if problem else not found["problems"]
    assert (result.find([0, 1, 2], result.folder()) is None) == (verdict == "unusable")
    assert_gone(processes())


def test_the_report_for_people(cards, capsys):
    cards("copy:hangs")
    main(["check", "--links"])
    out = capsys.readouterr().out
    assert "| 0: A card | 5.0 x16 | unknown | -         | 40.0      | -         |" in out
    assert "set NCCL_P2P_DISABLE=1 and pass --disable-custom-all-reduce" in out


@pytest.mark.parametrize("trouble", ["start:crashes", "copy:CUDA out of memory"])
def test_a_failure_that_is_not_the_links_gives_no_verdict(trouble, cards, capsys):
    processes = cards(trouble)
    assert main(["check", "--links"]) == 1
    assert "could not" in capsys.readouterr().err and not result.find([0, 1], result.folder())
    assert_gone(processes())


@pytest.mark.parametrize("words", ["--links deepseek-v3", "--links --tp 2", "--json"])
def test_flags_that_do_not_go_together(words, capsys):
    assert main(["check", *words.split()]) == 2 and "--links" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "expected"), [("DMA-FQ", "translating"), ("identity", "passthrough"), (None, "off")]
)
def test_the_iommus_state(kind, expected, cards, monkeypatch, tmp_path):
    cards()
    monkeypatch.setattr(topology, "_PCI", tmp_path)
    (device := tmp_path / "0000:ff:00.7").mkdir()
    if kind:
        (device / "iommu_group").mkdir()
        (device / "iommu_group" / "type").write_text(f"{kind}\n")
    assert topology.slots()[0].iommu == expected


def launch(indices=(0, 1), capability=(12, 0)):
    log = []
    server = launcher.Server(indices, {capability}, len(indices), PCIE)
    return launcher.prepare(server, lambda _, line: log.append(line)), " ".join(log)


def test_a_start_checks_once_for_each_driver_and_set_of_cards(cards, monkeypatch):
    cards()
    assert "checking" in launch((0, 1, 2))[1] and launch() == (False, "")
    assert PCIE not in os.environ  # It is only for 4 or 8.
    for variable, value in (("FAKE_DRIVER", "590.2"), ("CUDA_VISIBLE_DEVICES", "2,1")):
        monkeypatch.setenv(variable, value)
        assert "checking" in launch()[1] and "checking" not in launch()[1]


def test_a_start_goes_without_peer_to_peer_that_is_broken(cards):
    cards("direct:crashes")
    disables, log = launch()
    assert disables and "This start goes without them" in log
    assert os.environ["NCCL_P2P_DISABLE"] == "1" and PCIE not in os.environ
    # A second launcher inherits that variable, and its config still needs the flag.
    assert launch()[0] and "checking" not in launch()[1]


def test_a_cache_that_cannot_be_written_still_spares_the_hang(cards, monkeypatch, tmp_path):
    cards("direct:crashes")
    (tmp_path / "a file").touch()
    monkeypatch.setenv("SM12X_CACHE_DIR", str(tmp_path / "a file"))
    disables, log = launch()
    assert disables and "could not be kept" in log


def test_a_new_fault_overrules_what_was_sound(cards, monkeypatch, capsys):
    def launch_on_two_of_them():
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1"):
            return launch()

    cards()
    assert not launch_on_two_of_them()[0]
    monkeypatch.setenv("FAKE_LINKS", "direct:crashes")
    main(["check", "--links"])
    assert launch_on_two_of_them()[0]


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("", "works and beats NCCL's"),
        ("slow", "it takes 30 µs for 64 tokens, where NCCL takes 20"),
        ("build:no compiler", "could not be built"),
        ("pcie:hangs", "failed its trial, and stays off: it did not finish in 1 s"),
        ("pcie:words arrived wrong", "failed its trial, and stays off: RuntimeError: words"),
    ],
)
def test_the_pcie_all_reduce_goes_on_only_once_it_has_worked_and_won(trouble, words, cards):
    processes = cards(trouble)
    disables, log = launch(FOUR)
    assert words in log and not disables
    assert os.environ.get(PCIE) == (None if trouble else "1")
    assert_gone(processes())


def test_a_stale_result_turns_nothing_on(cards, monkeypatch):
    cards()
    launch(FOUR)
    del os.environ[PCIE]
    monkeypatch.setenv("FAKE_LINKS", "pcie direct:crashes")  # As after a change of ACS.
    assert launch(FOUR)[0] and PCIE not in os.environ and os.environ["NCCL_P2P_DISABLE"] == "1"


@pytest.mark.parametrize("in_a_file", [False, True])
@pytest.mark.parametrize("setting", ["DISABLE=1", "LEVEL=LOC", "LEVEL=0", "LEVEL=nvl"])
def test_each_way_of_saying_no_peer_to_peer_is_honoured(
    setting, in_a_file, cards, monkeypatch, tmp_path
):
    processes = cards()
    (file := tmp_path / "nccl.conf").write_text(f"# A comment\r\nNCCL_P2P_{setting}\r\n")
    variable = ("NCCL_CONF_FILE", str(file)) if in_a_file else f"NCCL_P2P_{setting}".split("=")
    monkeypatch.setenv(*variable)
    disables, log = launch(FOUR)
    assert disables and setting in log and PCIE not in os.environ and not processes()


@pytest.mark.parametrize("content", ["", "[]", '{"verdict": "sound"}'])
def test_a_damaged_result_is_checked_again(content, cards):
    cards()
    launch()
    (result.folder() / "0-1.json").write_text(content)
    assert "checking" in launch()[1]


@pytest.mark.parametrize(
    ("trouble", "variable", "value"),
    [
        ("", PCIE, "0"),
        ("", "NCCL_P2P_LEVEL", "PIX"),
        ("direct:crashes", "NCCL_P2P_DISABLE", "0"),
        ("direct:crashes", "NCCL_P2P_LEVEL", "PIX"),
    ],
)
def test_a_users_own_setting_wins(trouble, variable, value, cards, monkeypatch):
    cards(trouble)
    monkeypatch.setenv(variable, value)
    before = dict(os.environ)
    assert not launch(FOUR)[0] and os.environ == before


def test_nothing_is_checked_where_it_is_not_wanted(cards, monkeypatch):
    processes = cards()
    assert launch((0,)) == launch(capability=(9, 0)) == (False, "")
    monkeypatch.setenv("SM12X_DISABLE", "link-check")
    assert launch() == (False, "")
    assert not processes()
