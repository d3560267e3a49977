"""A fresh process for each fake card, since the engines look at theirs as they are imported."""

import contextlib
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
# What CUDA reports of an RTX PRO 6000 and of a DGX Spark.
MEMORY = {"12.0": int(95.0 * 2**30), "12.1": int(119.7 * 2**30)}

# Slow to import, and blind to the card.
_PRELOADED = [
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torchvision",
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "compressed_tensors",
]


def run_fresh(fake_card, environment, function, *args, first_on_path=None):
    """For functions from a module that imports the engine only once they are called."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, PYTHONPATH=f"{fake_card}{os.pathsep}{ROOT}"):
        forkserver.ensure_running()
    start = environment | {"SM12X_PLUGIN": "0"}, first_on_path
    with ProcessPoolExecutor(1, context, _prepare, start) as process:
        return process.submit(function, *args).result()


def _prepare(environment, first_on_path):
    os.environ.update(environment)
    if first_on_path:
        sys.path.insert(0, str(first_on_path))


@contextlib.contextmanager
def plugin(enabled):
    with mock.patch.dict(os.environ, SM12X_PLUGIN=str(int(enabled))):
        yield


def or_error(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return f"error: {type(error).__name__}: {error}"


def patches_for(package):
    """By name, those against the installed release."""
    folder = ROOT / "patches" / f"{package}-{metadata.version(package)}"
    return {patch.stem: patch for patch in sorted(folder.glob("*.patch"))}


def patched_copy(package, patch, folder):
    """The installed release with the patch applied. Returns the folder to import it from."""
    site = Path(metadata.distribution(package).locate_file(""))
    touched = re.findall(rf"^\+\+\+ b/(.*?)({package}/.*)$", patch.read_text(), re.MULTILINE)
    copy = folder / touched[0][0]
    shutil.copytree(site / package, copy / package, copy_function=os.symlink)
    for _, file in touched:
        (copy / file).unlink()
        shutil.copyfile(site / file, copy / file)
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    subprocess.run(["git", "apply", patch], cwd=folder, check=True)
    return copy
