"""Each result as it comes, so that a run that was interrupted does not repeat it."""

import contextlib
import json
from pathlib import Path

# Microseconds, or why there are none.
Result = float | str


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[str, Result] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # The last line may be cut short. What cannot be read is measured again.
            with contextlib.suppress(ValueError, RecursionError):
                match json.loads(line):
                    case [str(key), str(reason)]:
                        self.results[key] = reason
                    case [str(key), float(microseconds)] if microseconds > 0:
                        self.results[key] = microseconds

    def record(self, key: str, result: Result) -> None:
        self.results[key] = result
        with self.path.open("a") as file:
            file.write("\n" + json.dumps([key, result]))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
