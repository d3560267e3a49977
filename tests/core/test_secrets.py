import shlex

import pytest

from sm12x_plugin.core import secrets
from sm12x_plugin.core.secrets import Secrets


@pytest.mark.parametrize(
    "flags",
    [
        "--api-key hunter2",
        "--api_key=hunter2",
        "--api-k first hunter2",
        "--hf-t hunter2",
        "--admin-a hunter2",
        "--ssl-keyfile-pa hunter2",
        """--model-loader-extra-config '{"any_name": "hunter2"}'""",
        "--model-loader-extra-config.any_name hunter2",
        """--kv-transfer-config '{"extra": {"password": "hunter2"}}'""",
        "--kv-transfer-config.extra.secret_key=hunter2",
        "--otlp-traces-endpoint https://me:hunter2@host/",
        "--model 's3://bucket/model?X-Amz-Signature=hunter2'",
    ],
)
def test_a_secret_is_hidden_however_it_is_given(flags):
    words, found = ["--max-model-len", "8", *shlex.split(flags), "--seed", "3"], Secrets()
    printed = secrets.join(found.hide_flags(words))
    assert "hunter2" not in printed + found.scrub(f"arguments: {words}")
    assert printed.startswith("--max-model-len 8 ") and printed.endswith(" --seed 3")


@pytest.mark.parametrize(
    "flags",
    [
        "--max-num-batched-tokens 8192 --tokenizer-mode deepseek_v4 --ssl-keyfile key.pem",
        """--speculative-config '{"method": "dspark", "num_speculative_tokens": 5}'""",
        """--model-loader-extra-config '{"concurrency": 16}'""",
    ],
)
def test_other_flags_are_left_as_they_are(flags):
    assert secrets.join(Secrets().hide_flags(shlex.split(flags))) == flags


def test_a_variable_is_shown_only_if_it_is_known_to_be_harmless():
    variables = dict(NCCL_P2P_LEVEL="SYS", DEBUG="1", VLLM_API_KEY="1234", MINE="hunter2")
    printed = secrets.join(Secrets().hide_variables(variables))
    assert printed == 'NCCL_P2P_LEVEL=SYS DEBUG=1 VLLM_API_KEY="$VLLM_API_KEY" MINE="$MINE"'
