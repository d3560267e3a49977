"""What both engines' dry runs do with a command line."""

import argparse
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from unittest import mock

from sm12x_plugin.checkpoint import files
from sm12x_plugin.core import settings, toolkit
from sm12x_plugin.doctor.dry_run.errors import UsageError

_TOKENIZER_FILES = "tokenizer*", "vocab*", "*.model", "tekken.json"
# The reasoning parsers look these up.
_TAGS = "<think>", "</think>", "<mm:think>", "</mm:think>"
_WORDS = 1024


@contextlib.contextmanager
def parsing(is_stock: bool) -> Iterator[None]:
    """Have a parser raise its message. For a stock start, turn the plugin off afterwards."""

    def refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        raise UsageError(message)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(argparse.ArgumentParser, "error", refuse))
        if is_stock:
            stack.enter_context(mock.patch.object(toolkit, "use_wheels"))
        yield
    if is_stock:
        os.environ[settings.PLUGIN] = "0"


def lacks_code(model: str) -> bool:
    """Return whether a model is a folder that has no Python code to be trusted."""
    return Path(model).is_dir() and not any(Path(model).glob("*.py"))


def stand_in_tokenizer(model: str) -> str | None:
    """Write a tokenizer for a model's folder that has none, and return where it is."""
    has_one = any(any(Path(model).glob(name)) for name in _TOKENIZER_FILES)
    if has_one or not Path(model, files.CONFIG).is_file():
        return None
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    size = _WORDS
    with contextlib.suppress(ValueError):  # Engram's hashes depend on the number of words.
        size = files.load(model).model.config.count("engram_compressed_vocab_size") or size
    words = [*(f"w{n}" for n in range(min(size, 2**20) - len(_TAGS))), *_TAGS]
    vocabulary = models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), eos_token="w1")
    tokenizer.add_tokens(list(_TAGS))
    tokenizer.save_pretrained(folder := tempfile.mkdtemp())
    shutil.copy(Path(model, files.CONFIG), folder)  # vLLM would wait for one, and try again.
    return folder
