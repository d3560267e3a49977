"""A small server of the OpenAI API, for `sm12x compare` and `sm12x prepare`.

As a program it stands in for `vllm serve`. Its tokens are words.
"""

import http.server
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from sm12x_plugin.commands.vllm import VllmCli


class Cli(VllmCli):
    SERVE, SERVER = ("engine", "serve"), (__name__, "serve")


class StandIn(http.server.ThreadingHTTPServer):
    """Its attributes are what a test may change."""

    request_queue_size = 64
    key, context, seconds_a_step, tokens_a_step = None, 1000, 0.002, 1
    scores = None, -1.0, -2.0, -9.0
    # The context that it says it has, if that is not its real one.
    claimed = None
    # The count of requests after which it breaks off an answer.
    lifetime = float("inf")

    def __init__(self, port=0, **changes):
        super().__init__(("127.0.0.1", port), _Handler)
        vars(self).update(changes)
        self.url, self.prompts, self.steps = f"http://127.0.0.1:{self.server_port}", [], []


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, drafts = self.server, len(self.server.steps) * (self.server.tokens_a_step > 1)
        if self.path == "/metrics":
            accepted = drafts * (server.tokens_a_step - 1)
            return self.answer(
                f'vllm:spec_decode_num_drafts_total{{engine="0"}} {drafts}.0\n'
                f"vllm:spec_decode_num_accepted_tokens_total {accepted}\n"
            )
        if self.path == "/health" or self.is_allowed():
            served = {"id": "served", "max_model_len": server.claimed or server.context}
            self.answer(json.dumps({"data": [served]}))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.is_allowed():
            return
        if body.get("echo"):
            if isinstance(server.scores, str):
                return self.answer(server.scores, 400)
            scores = server.scores and {"token_logprobs": server.scores}
            return self.answer(json.dumps({"choices": [{"logprobs": scores}]}))
        server.prompts.append(body["prompt"])
        usage = dict(
            prompt_tokens=len(body["prompt"].split()), completion_tokens=body["max_tokens"]
        )
        if sum(usage.values()) > server.context:
            return self.answer("the prompt is too long", 400)
        self.answer('data: {"choices": [{"text": "a"}]}\n\n')
        if len(server.prompts) > server.lifetime:
            return
        for _ in range(1, body["max_tokens"], server.tokens_a_step):
            time.sleep(server.seconds_a_step)
            server.steps.append(1)
            self.wfile.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        last = json.dumps({"choices": [], "usage": usage})
        self.wfile.write(f"data: {last}\n\ndata: [DONE]\n\n".encode())

    def is_allowed(self):
        sent = self.headers["Authorization"]
        if is_refused := self.server.key and sent != f"Bearer {self.server.key}":
            self.answer(f"\x1b[31m{sent} is not the key", 401)
        return not is_refused

    def answer(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def serve(model, *flags):
    has_plugin = "--plugin" in flags or os.environ["SM12X_PLUGIN"] == "1"
    child = subprocess.Popen(["sleep", "600"])
    with Path(model, "pids").open("a") as pids:
        print(os.getpid(), child.pid, file=pids)
    print("arguments:", flags, os.environ.get("HF_TOKEN"), flush=True)  # As the engines log theirs.
    if "--needs-plugin" in flags and not has_plugin:
        sys.exit("no kernel image is available")
    table = "  | mhc H=4096 | 1 to 128 | 5.0 | 9.0 | sm12x |"
    print(f"INFO sm12x: plugin 1.0 is enabled\n{table}" * has_plugin, flush=True)
    print(os.environ.get("STAND_IN_LOGS", ""), flush=True)
    key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
    scores = None, -1.0, -2.5 if has_plugin else -2.0, -9.0
    StandIn(int(flags[-1]), key=key, scores=scores, seconds_a_step=1e-4).serve_forever()


if __name__ == "__main__":
    serve(*sys.argv[2:])
