"""Puts the loads on one server, and scores the fixed texts on it."""

import contextlib
import math
import re
import statistics
from collections.abc import Callable, Mapping
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

from sm12x_plugin.bench.client import Client, Reply, ServerError, understood
from sm12x_plugin.bench.compare import texts
from sm12x_plugin.bench.compare.results import Load, Side, Timed

_DECODE, _PREFILL = (128, 256), Load(1, 8192, 1)
DEFAULT_LOADS = (
    *(Load(requests, *_DECODE) for requests in (1, 4, 16)),
    _PREFILL,
    Load(1, 2**17, 1),
)
# The rest of a context is room for a passage that has more tokens than the last one had.
_USED_CONTEXT = 0.9
# A passage that overflows the context all the same is cut to these shares of its length, in turn.
_CUTS = 0.85, 0.7, 0.5, 0.25, 0.1
_COMPLETIONS = "/v1/completions"


class Plan(NamedTuple):
    """What both servers are asked to do."""

    loads: tuple[Load, ...]
    waves: int
    text: str


def name_of(load: Load) -> str:
    requests = f"{load.requests} request{'s' * (load.requests > 1)}"
    if load.output_tokens > 1:
        sizes = load.prompt_tokens, load.output_tokens
        return f"decode, {requests}" + " of {} tokens in and {} out".format(*sizes) * (
            sizes != _DECODE
        )
    length = f" of {load.prompt_tokens}" * (load != _PREFILL)
    return f"prefill{length}" + f", {requests}" * (load.requests > 1)


def measure(
    client: Client,
    side: Side,
    plan: Plan,
    others: Mapping[str, Timed],
    begin: Callable[[str], object],
) -> None:
    """Fill in `side` step by step, so that it keeps what came before a ServerError.

    A load that the other server's context has shortened, in `others`, is as short here.
    """
    side.model, context = client.model()
    side.log = re.findall(r"(?m)^sm12x_.*", _metrics(client))
    run, done = _Run(client, side.model, plan), set()
    for asked in plan.loads:
        begin(name := name_of(asked))
        if (load := _fitted(asked, context)) not in done:
            done.add(load)
            side.loads[name] = run.time(asked, _no_longer(load, others.get(name)))
    begin("log-probabilities")
    side.scores = _scores(client, side.model)


def _fitted(load: Load, context: int) -> Load:
    if (room := int(_USED_CONTEXT * context)) < 4:
        return load
    output = min(load.output_tokens, max(room // 2, room - load.prompt_tokens))
    return Load(load.requests, min(load.prompt_tokens, room - output), output)


def _no_longer(load: Load, other: Timed | None) -> Load:
    if other is None:
        return load
    prompt = min(load.prompt_tokens, other.prompt_tokens)
    return Load(load.requests, prompt, min(load.output_tokens, other.output_tokens))


class _Sent(NamedTuple):
    """The length of a passage that the server took, and its reply."""

    characters: int
    reply: Reply
    # The server's error for the whole passage, if it had to be cut.
    refusal: ServerError | None


class _Run:
    """Sends waves of requests to one server."""

    def __init__(self, client: Client, model: str, plan: Plan) -> None:
        self.client, self.model, self.plan = client, model, plan

    def time(self, asked: Load, load: Load) -> Timed:
        """Time a load's waves, after one that warms the server up."""
        # Only the server can count tokens, so each wave's passages are cut by the last one's count.
        characters = _characters_for(load, [self._send(i, 200, 1) for i in range(8)]) * 0.8
        waves, before = [], _counters(self.client)
        for wave in range(1 + self.plan.waves):
            first = wave * load.requests
            work = [(first + i, int(characters), load.output_tokens) for i in range(load.requests)]
            # Its threads do not hold up an interrupt, as an executor's would.
            with ThreadPool(load.requests) as pool:
                waves.append(pool.starmap(self._send, work, chunksize=1))
            characters = _characters_for(load, waves[-1])
        timed = [sent for wave in waves[1:] for sent in wave]
        if timed[0].refusal and all(sent.refusal for sent in timed):
            raise timed[0].refusal  # The server takes less than it says, so this is another load.
        tokens, steps = (
            end - start for start, end in zip(before, _counters(self.client), strict=True)
        )
        return Timed(
            load.requests,
            load.prompt_tokens,
            load.output_tokens,
            asked,
            [_rate(load, [sent.reply for sent in wave]) for wave in waves[1:]],
            statistics.median(sent.reply.first for sent in timed),
            tokens / steps if steps > 0 and load.output_tokens > 1 else None,
        )

    def _send(self, index: int, characters: int, tokens: int) -> _Sent:
        """Send a passage, and then less of it for as long as the server refuses it as too long."""
        request = {"model": self.model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        length, cuts, refusal = characters, list(_CUTS), None
        while True:
            prompt = texts.passage(self.plan.text, index, length)
            try:
                return _Sent(length, self.client.stream(request | {"prompt": prompt}), refusal)
            except ServerError as error:
                if not (cuts and error.status == 400):
                    raise
                length, refusal = int(characters * cuts.pop(0)), error


def _characters_for(load: Load, sent: list[_Sent]) -> float:
    """Return the characters that make a prompt of the load's length, going by these passages."""
    tokens = sum(max(1, each.reply.prompt_tokens) for each in sent)
    return max(1, load.prompt_tokens * sum(each.characters for each in sent) / tokens)


def _rate(load: Load, wave: list[Reply]) -> float:
    """Return a wave's tokens a second: of the prompts, or else of what follows the first token."""
    if load.output_tokens == 1:
        return sum(reply.prompt_tokens for reply in wave) / max(reply.first for reply in wave)
    tokens = sum(reply.output_tokens - 1 for reply in wave)
    seconds = sum(reply.last - reply.first for reply in wave)
    if tokens <= 0 or seconds <= 0:
        raise ServerError("The server sent each answer in one piece, so decoding cannot be timed")
    return len(wave) * tokens / seconds


def _metrics(client: Client) -> str:
    """Return the server's metrics. SGLang has none by default, and a proxy may hide them."""
    with contextlib.suppress(ServerError):
        return client.text("/metrics")
    return ""


def _counters(client: Client) -> tuple[float, float]:
    """Return the tokens that requests have got from steps with drafts, and those steps."""
    metrics = _metrics(client)

    def total(name: str) -> float:
        return sum(
            map(float, re.findall(rf"(?m)^{name}_total\b.* (\d+\.?\d*(?:e\+\d+)?)$", metrics))
        )

    if steps := total("vllm:spec_decode_num_drafts"):
        return steps + total("vllm:spec_decode_num_accepted_tokens"), steps
    if "sglang:" in metrics:
        # A request's first token comes from its prefill.
        tokens = total("sglang:generation_tokens") - total("sglang:num_requests")
        return tokens, total("sglang:spec_verify_calls")
    return 0, 0


def _scores(client: Client, model: str) -> list[float]:
    """Return the fixed texts' log-probabilities, or none if the server does not give them."""
    request = {"model": model, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    found: list[float] = []
    for text in texts.SCORED:
        try:
            reply = client.ask(_COMPLETIONS, request | {"prompt": text})
        except ServerError as error:
            # vLLM also answers with 400 if it cannot write a NaN.
            if error.status in (400, 422, 501) and not re.search(r"(?i)\b(nan|inf)\b", str(error)):
                return []
            raise
        with understood(_COMPLETIONS):
            scores = (reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or []
            # The first token has no score, and the last one was generated.
            if not all(score is not None and math.isfinite(score) for score in scores[1:-1]):
                raise ServerError("Some of the server's log-probabilities are not numbers")
        found += scores[1:-1]
    return found
