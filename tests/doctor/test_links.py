"""What doctor says of the links between this machine's cards."""

from types import SimpleNamespace

import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.doctor import machine, traps
from tests.doctor.conftest import install_cards
from tests.support import fake_links


@pytest.mark.parametrize(
    ("trouble", "disabled", "trap", "words"),
    [
        ("", "", "checked-pcie", "work, and an all-reduce sums 10.0 GB/s"),
        ("direct:crashes", "", "broken-peer-to-peer", "--plugin sm12x starts without them"),
        ("direct:crashes", "link-check", "broken-peer-to-peer", "set NCCL_P2P_DISABLE=1 and pass"),
    ],
)
def test_the_last_check_is_reported(trouble, disabled, trap, words, monkeypatch, tmp_path, capsys):
    fake_links.install(monkeypatch, tmp_path, trouble)
    monkeypatch.setenv("FAKE_COUNT", "2")
    monkeypatch.setenv("SM12X_DISABLE", disabled)
    install_cards(monkeypatch, (12, 0), (12, 0))

    def said(cards):
        found = traps.of_links(SimpleNamespace(world_size=2, nodes=1), cards)
        return {trap.name: f"{trap.problem} {trap.remedy}" for trap in found}

    assert "Run sm12x check --links" in said(machine.find_cards())["unchecked-pcie"]
    main(["check", "--links"])
    capsys.readouterr()
    found = said(machine.find_cards())
    assert words in found[trap] and "unchecked-pcie" not in found
    assert "unchecked-pcie" in said(machine.named_cards("2x RTX PRO 6000"))
