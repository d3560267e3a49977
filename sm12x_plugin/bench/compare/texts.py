"""The text that the servers are sent. Drafts are of no use on random tokens, so it is real text."""

import hashlib
import uuid

# These are scored. The short ones are few enough tokens for the kernels that decode.
SCORED = (
    "Water boils at 100 degrees.",
    "The capital of France is Paris.",
    "import os\nimport sys\n",
    "def mean(values):\n"
    '    """Return the average of a list of numbers."""\n'
    "    if not values:\n"
    '        raise ValueError("the list is empty")\n'
    "    return sum(values) / len(values)\n",
    "A river begins as rain on high ground. Small streams join one another on their way down, and "
    "each carries a little sand and gravel with it. Where the land is steep, the water is quick "
    "and cuts a narrow valley. Where the land is flat, it slows, drops what it has carried, and "
    "wanders from side to side. Farmers have always settled on those plains, because every flood "
    "leaves new soil behind. Towns grew at the places where the river could be crossed, and ports "
    "grew where it met the sea. Many of the largest cities in the world still stand there.",
)

# With less, the requests of a wave would all have the same passage.
FEWEST_CHARACTERS, MOST_BYTES = 10_000, 2**26
_GOLDEN_RATIO = 0.6180339887


def default() -> str:
    """Return the Python language reference, which comes with the interpreter."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def passage(text: str, index: int, characters: int) -> str:
    """Return one of the passages that are spread over a text, which repeats if it is too short.

    It begins with a number of its own, so that no server has it in a prefix cache.
    """
    start = int(index * _GOLDEN_RATIO % 1 * len(text))
    repeated = text * (1 + (start + characters) // len(text))
    return f"{uuid.uuid4().int % 10**12:012}\n{repeated[start : start + characters]}"
