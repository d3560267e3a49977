"""On a stand-in engine. tests/engines/vllm/test_running_server.py has vLLM's own front end."""

import json
import random
import threading
from pathlib import Path

import pytest

from sm12x_plugin.bench.compare import run
from sm12x_plugin.bench.compare.results import Load, Timed, verdict
from sm12x_plugin.cli import main
from tests.support.stand_in_engine import StandIn

SAVED_FILE_1 = Path(__file__).parents[1] / "common" / "compare-v1.json"
QUICK = ["--loads", "2:40:9", "1:300:1", "--waves", "6"]
DECODE = "decode, 2 requests of 40 tokens in and 9 out"
pytestmark = pytest.mark.usefixtures("model")


@pytest.fixture
def start():
    """Returns a function that starts a stand-in server in this process."""
    servers = []

    def start(**changes):
        servers.append(server := StandIn(**changes))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def compare(capsys):
    """Returns the JSON and the Markdown report of two sides."""

    def compare(baseline, candidate, flags=QUICK, status=0):
        sides = ["--baseline", getattr(baseline, "url", baseline)]
        sides += ["--candidate", getattr(candidate, "url", candidate)]
        assert main(["compare", *sides, *flags, "--json", "--report", "mine.md"]) == status
        return json.loads(capsys.readouterr().out), Path("mine.md").read_text()

    return compare


def test_a_model_is_served_without_the_plugin_and_with_it(model, capsys):
    assert main(["compare", str(model), "--tp", "2", "--json", "--re", "x", "--waves", "6"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert "candidate: decode, 16 requests" in printed.err
    assert report["command"] == ["engine", "serve", str(model), "--tp", "2", "--re", "x"]
    assert report["cards"] and {"versions", "variables"} <= report.keys()
    # The context holds no longer prompt than the first prefill's.
    names = ["decode, 1 request", "decode, 4 requests", "decode, 16 requests", "prefill"]
    assert list(report["stock"]["loads"]) == list(report["plugin"]["loads"]) == names
    prefill = report["plugin"]["loads"]["prefill"]
    assert prefill["prompt_tokens"] == 899
    assert prefill["tokens_per_second"].keys() == {"median", "least", "most"}
    assert report["log_probabilities"]["mean_difference"] == 0.25
    assert report["stock"]["log"] == [] and len(report["plugin"]["log"]) == 2
    (text,) = map(Path.read_text, Path().glob("sm12x-compare-*"))
    for words in (
        "2 x A card, driver 580.1",
        f"serve '{model}' --tp 2 --re x --plugin sm12x",
        "| mhc H=4096 | 1 to 128 | 5.0 | 9.0 | sm12x |",
    ):
        assert words in text


def test_two_running_servers_get_the_same_real_text_and_no_prompt_twice(start, compare):
    slow, drafting = start(seconds_a_step=0.02), start(seconds_a_step=0.02, tokens_a_step=4)
    report, text = compare(f"{slow.url}/v1/", drafting)
    before, after = (report[side]["loads"][DECODE] for side in ("stock", "plugin"))
    assert before["tokens_per_second"]["median"] == pytest.approx(2 / 0.02, rel=0.3)
    assert (before["tokens_a_step"], after["tokens_a_step"]) == (None, 4)
    assert report["verdicts"][DECODE] == "faster, beyond the noise"
    assert "Seconds to the first token" in text and "| 4.00 " in text
    assert len({prompt[:12] for prompt in slow.prompts + drafting.prompts}) == 2 * len(slow.prompts)
    passages = [sorted(prompt[13:60] for prompt in each.prompts) for each in (slow, drafting)]
    assert passages[0] == passages[1] and " the " in slow.prompts[-1]


def test_one_side_is_saved_and_compared_later_under_its_loads(start, compare, capsys):
    assert main(["compare", "--baseline", start().url, "--save", "old.json", *QUICK]) == 0
    assert "| Baseline" in capsys.readouterr().out
    report, _ = compare("old.json", start(scores=[None, -1.5, -2.0, 0]), flags=[])
    assert list(report["verdicts"]) == [DECODE, "prefill of 300"]
    assert report["log_probabilities"]["largest_difference"] == 0.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_file_1_opens(encoding, compare):
    Path("old.json").write_text(SAVED_FILE_1.read_text(), encoding, newline="\r\n")
    report, _ = compare("old.json", str(SAVED_FILE_1), flags=[])
    assert report["stock"] == report["plugin"]
    assert report["stock"]["loads"]["decode, 1 request"]["tokens_per_second"]["median"] == 201.5
    assert set(report["verdicts"].values()) == {"within the noise"}


def test_a_side_may_be_a_whole_command_with_its_own_key(serve_command, start, compare):
    report, text = compare(start(), f"SM12X_PLUGIN=1 {serve_command} --api-key hunter1 --port 1")
    assert report["plugin"]["log"] and len(report["verdicts"]) == 2
    assert "hunter" not in text + json.dumps(report) and '--api-key "$API_KEY"' in text


def test_each_server_gets_only_its_own_key(start, compare, monkeypatch):
    monkeypatch.setenv("BASELINE_API_KEY", "hunter1\n")
    monkeypatch.setenv("CANDIDATE_API_KEY", "hunter2")
    report, text = compare(start(key="hunter1"), start(key="hunter1"), status=1)
    assert report["stock"]["problem"] is None and "Put it in CANDIDATE_API_KEY" in text
    assert "hunter" not in text + json.dumps(report) and "\x1b" not in text


def test_a_server_that_dies_halfway_keeps_its_first_load_and_is_not_saved(start, compare):
    report, text = compare(start(lifetime=25), start(), status=1)
    assert list(report["stock"]["loads"]) == list(report["verdicts"]) == [DECODE]
    assert len(report["plugin"]["loads"]) == 2 and "answer ended before" in text
    Path("old.json").write_text("earlier results")
    assert (
        main(["compare", "--baseline", start(lifetime=25).url, "--save", "old.json", *QUICK]) == 1
    )
    assert Path("old.json").read_text() == "earlier results"


@pytest.mark.parametrize(
    ("scores", "status", "words"),
    [
        (None, 0, "not compared, because the candidate gave none"),
        ("echo is not supported", 0, "not compared, because the candidate gave none"),
        ([None, -1.0, 0.0], 0, "because the tokenizers differ"),
        ([None, float("nan"), 0.0], 1, "are not numbers"),
        ("Out of range float values are not JSON compliant: nan", 1, "compliant: nan"),
    ],
)
def test_speeds_stand_without_log_probabilities(scores, status, words, start, compare):
    report, text = compare(start(), start(scores=scores), status=status)
    assert len(report["verdicts"]) == 2 and report["log_probabilities"] is None and words in text


@pytest.mark.parametrize("contexts", [(200, 1000), (1000, 200)])
def test_prompts_of_different_lengths_are_never_compared(contexts, start, compare):
    report, _ = compare(*(start(context=context) for context in contexts))
    is_refused = report["verdicts"]["prefill of 300"].startswith("not comparable")
    assert is_refused is (contexts[1] == 200)


def test_passages_that_overflow_the_context_are_cut_to_fit(start, compare):
    Path("uneven.txt").write_text(("unhesitatingly " * 800 + "a b " * 3000) * 2)
    servers = start(), start()
    flags = "--loads", "1:8192:1", "3:850:20", "--waves", "6", "--text", "uneven.txt"
    report, _ = compare(*servers, flags)
    assert max(len(prompt.split()) for prompt in servers[0].prompts) > servers[0].context
    assert len(report["verdicts"]) == 2 and report["log_probabilities"]


def test_a_load_that_never_fits_is_not_reported_as_timed(start, compare):
    report, _ = compare(start(context=200, claimed=1000), start(), status=1)
    assert list(report["stock"]["loads"]) == [DECODE]
    assert "the prompt is too long" in report["stock"]["problem"]


def test_the_users_text_is_sent_however_it_was_saved(start, compare):
    Path("mine.txt").write_text("Ein schöner Satz.\n" * 1000, "utf-8-sig", newline="\r\n")
    compare(server := start(), server, [*QUICK, "--text", "mine.txt"])
    assert all("schöner Satz.\nEin" in p and "\ufeff" not in p for p in server.prompts)


def test_noise_is_seldom_taken_for_a_difference_and_a_clear_one_is_found():
    draw, load = random.Random(0), Load(1, 128, 256)

    def timed(rate, noise):
        return Timed(1, 128, 256, load, [draw.gauss(rate, noise) for _ in range(9)], 0.1, None)

    alike = [verdict(timed(100, 10), timed(100, 10)) for _ in range(1000)]
    assert alike.count("within the noise") > 950
    assert verdict(timed(100, 0.01), timed(101, 0.01)) == "within the noise"
    assert verdict(timed(100, 1), timed(90, 1)) == "slower, beyond the noise"


def test_a_newline_in_a_path_stays_inside_the_reports_block_of_code(model):
    (odd := model.with_name("my\n# model")).symlink_to(model)
    assert main(["compare", str(odd), "--report", "mine.md", *QUICK]) == 0
    assert "\n    # model" in Path("mine.md").read_text()


def test_a_model_that_starts_only_with_the_plugin_is_still_timed(model, capsys):
    assert main(["compare", str(model), *QUICK, "--report", "mine.md", "--", "--needs-plugin"]) == 1
    for text in (capsys.readouterr().out, Path("mine.md").read_text()):
        assert "**The baseline failed:**\n\n    The server did not start" in text
        assert "no kernel image" in text and DECODE in text


def test_no_secret_reaches_the_report_or_the_logs_that_stay(model, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter0")
    flags = ["--ssl-keyfile-password", "hunter1", "--hf-tok=hunter2", "--api-k", "hunter3"]
    flags += ["--model-loader-extra-config", '{"s3_id": "hunter4"}', "--needs-plugin"]
    assert main(["compare", str(model), *QUICK, "--json", *flags]) == 1
    files = [path.read_text() for path in Path().rglob("*") if path.suffix in (".md", ".log")]
    printed = capsys.readouterr()
    assert "hunter" not in "".join([*printed, *files])
    assert any('--hf-tok="$HF_TOKEN_2" --api-k "$API_KEY"' in text for text in files)
    assert "'$SSL_KEYFILE_PASSWORD'" in json.loads(printed.out)["stock"]["problem"]


def test_an_interrupt_leaves_no_process(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "measure", interrupt)
    assert main(["compare", str(model)]) == 130
    assert len((model / "pids").read_text().split()) == 2


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--port=1"], 2, "leave out --port"),
        (["--skip_tokenizer_init"], 2, "leave out --skip-tokenizer-init"),
        (["--save", "both.json"], 2, "one of them and --save"),
        (["--text", "my model/pids"], 1, "at least 10000 characters"),
        (["--report", "no/such/folder.md"], 1, "No such file"),
        (["--report", "."], 1, "Is a directory"),
    ],
)
def test_what_would_fail_later_is_refused_at_once(model, capsys, flags, status, words):
    assert main(["compare", str(model), *flags]) == status
    assert words in capsys.readouterr().err and not (model / "pids").read_text()


@pytest.mark.parametrize(
    ("baseline", "flags", "status", "words"),
    [
        ("http://me:hunter1@127.0.0.1:1", [], 2, "without a login or a query"),
        ("http://127.0.0.1:1/?key=hunter1", [], 2, "without a login or a query"),
        ("127.0.0.1:1", [], 2, "begins with http://"),
        ("docker run image --api-key hunter1", [], 2, "neither vllm serve nor"),
        ("vllm serve M --headless", [], 2, "leave out --headless"),
        ("other.json", [], 1, "--save did not write it"),
        ("later.json", [], 1, "another release"),
        ("damaged.json", [], 1, "missing required field"),
        ("vllm serve M", ["--hf-token=hunter1"], 2, "--hf-token does not go with"),
        (str(SAVED_FILE_1), ["--report", str(SAVED_FILE_1)], 2, "would be overwritten"),
    ],
)
def test_a_side_that_cannot_be_used_is_refused_at_once(baseline, flags, status, words, capsys):
    Path("other.json").write_text("{}")
    Path("later.json").write_text('{"version": 2, "server": {}}')
    Path("damaged.json").write_text('{"version": 1, "server": {}}')
    sides = ["--baseline", baseline, "--candidate", str(SAVED_FILE_1)]
    assert main(["compare", *sides, *flags]) == status
    assert words in (printed := capsys.readouterr().err) and "hunter" not in printed


def test_other_commands_still_refuse_a_flag_that_they_do_not_know(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--no-such-flag"])
    assert "unrecognized arguments: --no-such-flag" in capsys.readouterr().err
