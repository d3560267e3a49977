"""Tells an engine's refusal from an error that only the faked card causes."""

import dis
import linecache
import re
import textwrap
from collections.abc import Iterator
from types import TracebackType

from sm12x_plugin.checkpoint.patterns import SlowPatternError
from sm12x_plugin.doctor.dry_run.outcome import Failure, Step

_LONGEST_MESSAGE = 900
# An error that starts in these says nothing of the command.
_NOT_THE_ENGINE = re.compile(r"(torch|triton|importlib|ctypes|unittest|.*\.dry_run)\b")
_ABOUT_THE_FAKE = re.compile(
    r"\bmeta\b|needs a card|NVIDIA driver|CUDA (error:|driver|GPUs)|NVML|libcuda|cudaError"
    # vLLM says so of any error as it imports a model.
    r"|failed to be inspected"
    # The folder may have only a config.
    r"|does not appear to have a file|Can't load \w+ (processor|extractor)"
)
# The machine's state, or the network's, may be another at the real start.
_OF_THE_MOMENT = ImportError, MemoryError, TimeoutError, ConnectionError
_LACKS_A_FIELD = re.compile(r"Config\w*(' object has no attribute|\.__init__\(\) missing)")
_PYDANTICS_DETAIL = re.compile(r"\[type=.*input_type=\w+\]|For further information visit \S+")
_MISFIT = re.compile(r"size of the tensor|exceeds dimension size|number of sizes provided")


class UsageError(SystemExit):
    """The engine's parser does not take the command."""


def failure_of(error: BaseException, step: Step) -> Failure:
    """Describe an error that ended a step, in the engine's own words."""
    message, last = _message(error), _innermost(error)
    if is_refusal(error, step):
        return Failure(step, message, is_refusal=True)
    where = f" (at {last.tb_frame.f_globals.get('__name__')}:{last.tb_lineno})" if last else ""
    return Failure(step, message + where, is_refusal=False)


def is_refusal(error: BaseException, step: Step) -> bool:
    """Return whether a real start would meet this error too."""
    if isinstance(error, UsageError | SlowPatternError):
        return True
    chain = list(_causes(error))
    if any(isinstance(e, _OF_THE_MOMENT) or _ABOUT_THE_FAKE.search(str(e)) for e in chain):
        return False
    if step is Step.LOAD and _MISFIT.search(str(error)):
        return True
    last = _innermost(error)
    if step is Step.IMPORT or last is None:
        return False
    module, code = last.tb_frame.f_globals.get("__name__", ""), last.tb_frame.f_code
    if code.co_name == "__getattr__":
        # A config's dtype is looked up among torch's names. Any other name is one that has moved.
        return step is Step.CONFIG and module == "torch"
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    is_a_gate = is_raised and isinstance(error, ValueError | RuntimeError)
    if _NOT_THE_ENGINE.match(module) or (module.startswith("sm12x") and not is_a_gate):
        return False
    if step is Step.CONFIG:
        return True
    if isinstance(error, AssertionError) and "None" in _line_of(last):
        return False  # The dry run leaves out some of an engine's parts, such as its communicators.
    lacks_a_name = isinstance(error, KeyError) and step in (Step.BUILD, Step.LOAD)
    return is_raised or lacks_a_name or bool(_LACKS_A_FIELD.search(str(error)))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _innermost(error: BaseException) -> TracebackType | None:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last


def _line_of(traceback: TracebackType) -> str:
    return linecache.getline(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno).strip()


def _message(error: BaseException) -> str:
    text = str(error)
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        # Pydantic's own text quotes all of the arguments.
        found = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
        text = "; ".join(f"{field}: {what}" if field else what for field, what in found)
        text = text.replace("Value error, ", "")
    elif not isinstance(error, ValueError | SystemExit):
        last = _innermost(error)
        text = f"{type(error).__name__}: {text or (last and _line_of(last))}"
    if error.__cause__ and str(error.__cause__) not in text:
        text += f" ({_message(error.__cause__)})"
    # A secret that is cut short would no longer be recognized.
    text = _PYDANTICS_DETAIL.sub("", text)
    return textwrap.shorten(text, _LONGEST_MESSAGE, placeholder=" ...", break_on_hyphens=False)
