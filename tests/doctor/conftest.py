import json
from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.cli import main
from sm12x_plugin.doctor import machine
from sm12x_plugin.policy.memory import GIB


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    """The engines' own folders have the tests that ask them."""
    monkeypatch.setattr(machine, "find_software", lambda: machine.Software({}, (13, 0)))


@pytest.fixture
def doctor(capsys, monkeypatch):
    """The JSON report, on a machine with nvcc and with these versions alone."""

    def report(*arguments, nvcc=(13, 0), status=0, software=(), **versions):
        versions = {"triton": "3.8.0", "flashinfer-python": "0.7.0"} | versions
        found = machine.Software(versions, nvcc, **dict(software))
        monkeypatch.setattr(machine, "find_software", lambda: found)
        assert main(["doctor", "--json", *map(str, arguments)]) == status
        return json.loads(capsys.readouterr().out)

    return report


def traps(report, engine="vllm", *severities):
    found = report["traps"] + report["engines"][engine]["traps"]
    return {
        trap["name"]: f"{trap['problem']} {trap['remedy']}"
        for trap in found
        if trap["severity"] in severities or not severities
    }


def install_cards(monkeypatch, *capabilities):
    card = dict(name="A card", multi_processor_count=188, total_memory=95 * GIB)
    cards = [SimpleNamespace(major=major, minor=minor, **card) for major, minor in capabilities]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
