"""For `sm12x compare`: an engine's `command` module, and as a program its server and client."""

import http.server
import json
import os
import subprocess
import sys
from pathlib import Path

SERVE, SERVER = ("engine", "serve"), (__name__, "serve")


def client(url, model, served, flags, load):
    return [__name__, "bench", model, json.dumps(load)]


def serve(model, *flags):
    has_plugin = "--plugin" in flags or os.environ["SM12X_PLUGIN"] == "1"
    child = subprocess.Popen(["sleep", "600"])
    with Path(model, "pids").open("a") as pids:
        print(os.getpid(), child.pid, file=pids)
    print("arguments:", flags, os.environ.get("HF_TOKEN"), flush=True)  # As the engines log theirs.
    if "--needs-plugin" in flags and not has_plugin:
        sys.exit("no kernel image is available")
    table = "  | mhc H=4096 | 1 to 128 | 5.0 | 9.0 | sm12x |"
    print(f"INFO sm12x: plugin is enabled\n{table}" * has_plugin, flush=True)
    Path(model, "seconds").write_text("0.008" if has_plugin else "0.01")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"data": [{"id": "served", "max_model_len": 1000}]})

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            scores = [None, -1.0, -2.5 if has_plugin else -2.0, -9.0]
            self.answer({"choices": [{"logprobs": {"token_logprobs": scores}}]})

        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    http.server.HTTPServer(("127.0.0.1", int(flags[-1])), Handler).serve_forever()


def bench(model, load, results):
    requests, waves, prompt, output, _ = json.loads(load)
    step = float(Path(model, "seconds").read_text())
    # The first wave is slow, and so is the last.
    steps = [step * slow for slow in (9, *[1] * (waves - 2), 2) for _ in range(requests)]
    found = {
        "errors": [""] * len(steps),
        "input_lens": [prompt] * len(steps),
        "output_lens": [output] * len(steps),
        "ttfts": [10 * step for step in steps],
        "itls": [[step] * (output - 1) for step in steps],
    }
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    {"serve": serve, "bench": bench}[sys.argv[1]](*sys.argv[2:])
