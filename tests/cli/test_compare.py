"""On a stand-in engine. tests/engines has the real clients' flags, and tests/gpu the servers."""

import json
from pathlib import Path

import pytest

from sm12x_plugin.bench.compare import run, server
from sm12x_plugin.cli import compare, main
from tests.support import stand_in_engine


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The folder of one. Its servers must all have gone by the end."""
    monkeypatch.setattr(compare, "_ENGINES", {"pytest": stand_in_engine})
    monkeypatch.setattr(run, "cards", lambda: [{"name": "A card", "driver": "580.1"}] * 2)
    monkeypatch.setattr(server, "_SECONDS_TO_STOP", 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("SM12X_PLUGIN", "1")
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my model").mkdir()
    (folder / "pids").touch()
    yield folder
    for pid in (folder / "pids").read_text().split():
        status = Path("/proc", pid, "status")
        assert not status.exists() or "zombie" in status.read_text()


def test_both_servers_are_timed_and_scored(model, capsys):
    assert main(["compare", str(model), "--tp", "2", "--json", "--re", "x"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert "plugin: decode, 16 requests" in printed.err
    stock, plugin = (report[side]["loads"] for side in ("stock", "plugin"))
    rates = {"median": 400, "least": 200, "most": 400}
    assert stock["decode, 4 requests"]["tokens_per_second"] == rates
    assert plugin["prefill"]["tokens_per_second"]["median"] == 898 / 0.08
    assert report["log_probabilities"]["mean_difference"] == 0.25
    (text,) = map(Path.read_text, Path().glob("sm12x-compare-*"))
    for words in (
        "2 x A card, driver 580.1",
        f"engine serve '{model}' --tp 2 --re x",
        "| 100 (50 to 100)",
        "1.25x",
        "sm12x: plugin is enabled",
        "| mhc H=4096 | 1 to 128 | 5.0 | 9.0 | sm12x |",
    ):
        assert words in text


def test_a_newline_in_a_path_stays_inside_the_reports_block_of_code(model):
    (odd := model.with_name("my\n# model")).symlink_to(model)
    assert main(["compare", str(odd), "--report", "mine.md"]) == 0
    assert "\n    # model" in Path("mine.md").read_text()


def test_a_model_that_starts_only_with_the_plugin_is_still_timed(model, capsys):
    assert main(["compare", str(model), "--report", "mine.md", "--", "--needs-plugin"]) == 1
    for text in (capsys.readouterr().out, Path("mine.md").read_text()):
        assert "**Without the plugin:** The server did not start" in text
        assert "no kernel image" in text and "125 (62 to 125)" in text


def test_no_secret_reaches_the_report_or_the_logs_that_stay(model, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter0")
    flags = ["--ssl-keyfile-password", "hunter1", "--hf-tok=hunter2", "--api-k", "hunter3"]
    flags += ["--model-loader-extra-config", '{"s3_id": "hunter4"}', "--needs-plugin"]
    assert main(["compare", str(model), "--json", *flags]) == 1
    files = [path.read_text() for path in Path().rglob("*") if path.suffix in (".md", ".log")]
    printed = capsys.readouterr()
    assert "hunter" not in "".join([*printed, *files])
    assert any('--hf-tok="$HF_TOKEN_2" --api-k "$API_KEY"' in text for text in files)
    assert "'$SSL_KEYFILE_PASSWORD'" in json.loads(printed.out)["stock"]["problem"]


def test_an_interrupt_leaves_no_process(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "_drive", interrupt)
    assert main(["compare", str(model)]) == 130
    assert len((model / "pids").read_text().split()) == 2


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--port=1"], 2, "leave out --port"),
        (["--api_key", "secret"], 2, "leave out --api-key"),
        (["--report", "no/such/folder.md"], 1, "No such file"),
        (["--report", "."], 1, "Is a directory"),
    ],
)
def test_what_would_fail_later_is_refused_at_once(model, capsys, flags, status, words):
    assert main(["compare", str(model), *flags]) == status
    assert words in capsys.readouterr().err and not (model / "pids").read_text()


def test_other_commands_still_refuse_a_flag_that_they_do_not_know(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--no-such-flag"])
    assert "unrecognized arguments: --no-such-flag" in capsys.readouterr().err
