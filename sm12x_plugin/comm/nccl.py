"""What the user has told NCCL about peer-to-peer copies, in variables or in its config files."""

import contextlib
import os
import re
from pathlib import Path

DISABLE, LEVEL = "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"
_SYSTEM_FILE = Path("/etc/nccl.conf")
# Only within a card, or only over NVLink, which these cards lack. A number is the older spelling.
_NO_DISTANCE = "LOC", "NVL", "0"


def setting(name: str) -> str | None:
    """Return one of NCCL's settings, from the first of the places in which NCCL looks."""
    if name in os.environ:
        return os.environ[name]
    users = Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))
    for file in (users, _SYSTEM_FILE):
        with contextlib.suppress(OSError):
            if found := re.search(f"^{name}=(.*)", file.read_text(errors="replace"), re.MULTILINE):
                return found[1].strip()
    return None


def forbids_peer_to_peer() -> str | None:
    """Return the setting with which the user has said that there is to be none."""
    if (value := setting(DISABLE) or "0").strip() != "0":
        return f"{DISABLE}={value}"
    level = setting(LEVEL) or ""
    return f"{LEVEL}={level}" if level.strip().upper() in _NO_DISTANCE else None


def limits_peer_to_peer() -> bool:
    """Return whether the user allows it between some cards at most."""
    return (setting(LEVEL) or "SYS").strip().upper() != "SYS"
