"""Another library's exception, fit for a line of a report."""

import textwrap


def one_line(error: BaseException) -> str:
    """Triton's errors quote the kernel, and have the point in the one that caused them."""
    while type(error).__name__ == "CompilationError" and error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return textwrap.shorten(f"{type(error).__name__}: {text}", 400, placeholder=" ...")
