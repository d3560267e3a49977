"""What the ops raise for arguments that they do not take.

An engine's adapter falls back on these alone, so that no bug of ours passes for one.
"""


class UnsupportedError(Exception):
    pass


class UnsupportedTypeError(UnsupportedError, TypeError):
    pass


class UnsupportedValueError(UnsupportedError, ValueError):
    pass
