"""Why a variant did not run: its own error, a fault or hang of the GPU's, or Triton's cache."""

import shlex
import tempfile
import time
from pathlib import Path

import torch
import triton

from sm12x_plugin.core import settings
from sm12x_plugin.core.spec import Plan, Spec, format_of
from sm12x_plugin.core.tuning import Fault
from sm12x_plugin.ops.base import uses_scaled_mma
from sm12x_plugin.policy.options import setting_without
from sm12x_plugin.runtime.device import Device, device_of

# A variant's largest batch takes under a second.
HANG_SECONDS = 60


class GpuFaultError(RuntimeError):
    """The process cannot use the GPU again."""

    def __init__(self, fault: Fault, remedy: str) -> None:
        super().__init__(fault, remedy)
        self.fault, self.remedy = fault, remedy

    def __str__(self) -> str:
        failed = f"the kernel variant {self.fault.variant} failed on {self.fault.layer}"
        return f"sm12x: {failed}: {self.fault.reason}. {self.remedy}"


def fault_of(spec: Spec, variant: Plan, card: Device, reason: str = "") -> Fault:
    """Return the record that a failure of this variant would have."""
    return Fault(
        spec.key, f"{spec.op} {format_of(spec).name} {variant}", card.dependent_launch, reason
    )


def on_record(spec: Spec, variant: Plan, card: Device) -> str | None:
    """Return why a variant is avoided, if it has failed before on a layer of any size."""
    own = fault_of(spec, variant, card)
    for fault in card.tuning.faults:
        if (fault.variant, fault.dependent_launch) == (own.variant, own.dependent_launch):
            return f"it failed before ({fault.reason}); sm12x check tries it again"
    return None


def remedy(spec: Spec, variant: Plan, card: Device) -> str:
    used = {settings.SCALED_MMA: uses_scaled_mma(variant), settings.PDL: card.dependent_launch}
    if switch := next((name for name, is_used in used.items() if is_used), None):
        switches = ",".join(sorted({*settings.disabled(), switch}))
        return f"{settings.DISABLE}={switches} avoids it, or else {setting_without(spec.op)}."
    return f"{setting_without(spec.op)} avoids it."


def wait(device: torch.device) -> None:
    """Wait for what has been launched, which is when CUDA reports its faults."""
    if device.type != "cuda":
        return
    done, deadline = (
        torch.cuda.current_stream(device).record_event(),
        time.monotonic() + HANG_SECONDS,
    )
    while not done.query():
        if time.monotonic() > deadline:
            raise TimeoutError(f"it did not finish in {HANG_SECONDS} s")
        time.sleep(1e-4)


def explain(error: Exception, spec: Spec, variant: Plan, device: torch.device) -> str:
    """Return an error in one line. Raises if the GPU is lost, or the variant is not to blame."""
    lines, card = str(error).strip().splitlines() or [""], device_of(device)
    if isinstance(error, TimeoutError) or is_lost(device):
        fault = fault_of(spec, variant, card, lines[0])
        raise GpuFaultError(fault, remedy(spec, variant, card)) from error
    folder = Path(triton.knobs.cache.dir)
    if problem := _cache_problem(folder):
        raise OSError(
            f"sm12x: Triton cannot use its cache in {folder}: {problem}, or set TRITON_CACHE_DIR "
            "to another folder."
        ) from error
    return f"{type(error).__name__}: {lines[-1]}"


def is_lost(device: torch.device) -> bool:
    try:
        wait(device)
    except (RuntimeError, TimeoutError):
        return True
    return False


def _cache_problem(folder: Path) -> str | None:
    """Return what is wrong with Triton's cache. Its errors then look like a variant's own."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"A full disk refuses this.")
    except OSError as error:
        return f"{error.strerror}. Make it writable"
    for path in folder.glob("*/*"):
        if path.suffix in (".json", ".cubin", ".so") and not path.stat().st_size:
            return f"{path.name} is empty. Run rm -r {shlex.quote(str(path.parent))}"
    return None
