"""Keeps the secrets in a serve command out of all that we print.

Each becomes a reference to a variable, so that a printed command still runs once those are set.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

# In a flag's, a variable's or a JSON key's name. "tokens", "tokenizer" and "keyfile" are harmless.
_SECRET_NAME = re.compile(
    r"key(?!file)|token(?!s|izer|[-_](id|budget|len|limit))|secret|passw|passphrase|pwd|credential"
    r"|(?<![a-z])(auth|pass|pw|sig|pat)(?![a-z])|authoriz|bearer|cookie|headers|signature",
    re.IGNORECASE,
)
# The engines take any unambiguous start of a flag.
_SECRET_FLAGS = "api-key", "admin-api-key", "hf-token", "ssl-keyfile-password"
_HARMLESS_FLAGS = ("ssl-keyfile",)
# Its JSON goes to storage clients as it is, so a text in it may be a secret under any name.
_OPAQUE_FLAG = "model-loader-extra-config"
_NAME_IN_A_VALUE = re.compile(r"""([\w.-]+)["']?\s*[:=]""")
_TEXT_IN_JSON = re.compile(r"""[:\[,]\s*["']((?:[^"'\\]|\\.)+)["'](?!\s*:)""")
_LOGIN_IN_A_URL = re.compile(r"://([^/\s@]+)@")
_PLAIN_VALUE = re.compile(r"true|false|[\d.,-]{0,15}", re.IGNORECASE)
# A variable of any other family may hold anything.
_KNOWN_VARIABLE = re.compile(
    r"(SM12X|VLLM|SGLANG|SGL|NCCL|GLOO|CUDA|TORCH|PYTORCH|TRITON|FLASHINFER|DG|HF|OMP|RAY|XDG)_.*"
    r"|.*PATH"
)


class Reference(str):
    """A word of a command that ends in a variable's name, for the shell to fill in."""


class Secrets:
    """Collects the secrets in a command, and hides them in any text."""

    def __init__(self) -> None:
        # The reference to each value, and to each text within one.
        self._references: dict[str, str] = {}

    @classmethod
    def of(cls, arguments: Sequence[str]) -> "Secrets":
        """Find those in our own arguments, any one of which may be a whole command in quotes."""
        found, words = cls(), list(arguments)
        for argument in arguments:
            with contextlib.suppress(ValueError):  # Its quotes do not match.
                words += shlex.split(argument) if " " in argument else ()
        found.hide_flags(words)
        settings = (word.partition("=") for word in words if re.match(r"[A-Za-z_]\w*=", word))
        found.hide_variables({name: value for name, _, value in settings})
        return found

    def hide_flags(self, words: Sequence[str]) -> list[str]:
        """Return a command's words, with a `Reference` in place of each secret."""
        hidden, flag = [], ""
        for word in words:
            lead, value = "", word
            if re.match(r"--?[a-zA-Z]", word):
                name, equals, value = word.partition("=")
                flag, lead = name.lstrip("-").lower().replace("_", "-"), name + equals
            is_secret = value and (_is_secret_flag(flag, value) or _holds_a_secret(value))
            hidden.append(Reference(lead + self._refer(flag, value)) if is_secret else word)
        return hidden

    def hide_variables(self, variables: Mapping[str, str]) -> list[str]:
        """Return the words that set these variables, with each secret left to the environment."""
        words: list[str] = []
        for name, value in variables.items():
            is_known = _KNOWN_VARIABLE.fullmatch(name) or _PLAIN_VALUE.fullmatch(value)
            if value and (_SECRET_NAME.search(name) or _holds_a_secret(value) or not is_known):
                self._note(value, f"${name}")
                words.append(Reference(f"{name}=${name}"))
            else:
                words.append(f"{name}={value}")
        return words

    def note_environment(self) -> None:
        """Add the secrets that a server would inherit, and so might log."""
        for name, value in os.environ.items():
            is_harmless = name in ("PWD", "OLDPWD") or _PLAIN_VALUE.fullmatch(value)
            if _SECRET_NAME.search(name) and not is_harmless:
                self._note(value, f"${name}")

    def scrub(self, text: str) -> str:
        """Return a log or a message without any of the secrets."""
        if not self._references:
            return text
        longest_first = sorted(self._references, key=len, reverse=True)
        pattern = rf"(?<![a-zA-Z0-9$])(?:{'|'.join(map(re.escape, longest_first))})(?![a-zA-Z0-9])"
        return re.sub(pattern, lambda found: self._references[found[0]], text)

    def _refer(self, flag: str, value: str) -> str:
        if value not in self._references:
            full = next((name for name in _SECRET_FLAGS if flag and name.startswith(flag)), flag)
            stem = "$" + re.sub(r"[^A-Z0-9]", "_", full.upper() or "SECRET")
            taken, names = set(self._references.values()), (f"{stem}_{n}" for n in range(2, 2**31))
            self._note(value, next(n for n in names if n not in taken) if stem in taken else stem)
        return self._references[value]

    def _note(self, value: str, reference: str) -> None:
        # An engine logs a value as it has parsed it.
        logins = (part for login in _LOGIN_IN_A_URL.findall(value) for part in login.split(":"))
        for text in filter(None, (value, *_TEXT_IN_JSON.findall(value), *logins)):
            for spelling in (text, repr(text)[1:-1]):
                self._references.setdefault(spelling, reference)


def join(words: Iterable[str]) -> str:
    """Quote words as `shlex.join` does, but so that the shell fills in each `Reference`."""

    def quote(word: str) -> str:
        if not isinstance(word, Reference):
            return shlex.quote(word)
        lead, _, name = word.rpartition("$")
        return f'{shlex.quote(lead) if lead else ""}"${name}"'

    return " ".join(map(quote, words))


def _is_secret_flag(flag: str, value: str) -> bool:
    name, is_dotted, _ = flag.partition(".")
    if len(name) > len("model-") and _OPAQUE_FLAG.startswith(name):
        is_text = not _PLAIN_VALUE.fullmatch(value) if is_dotted else _TEXT_IN_JSON.search(value)
        if is_text:
            return True
    is_abbreviated = flag and any(secret.startswith(flag) for secret in _SECRET_FLAGS)
    return flag not in _HARMLESS_FLAGS and bool(is_abbreviated or _SECRET_NAME.search(flag))


def _holds_a_secret(value: str) -> bool:
    """Return whether JSON, a URL or a list of settings has a secret in it."""
    names = _NAME_IN_A_VALUE.findall(value)
    return bool(_LOGIN_IN_A_URL.search(value)) or any(map(_SECRET_NAME.search, names))
