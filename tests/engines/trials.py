"""A nightly build whose loader is the release's, and one whose loader has changed on purpose."""

import os
import shutil

from sm12x_plugin.core.packages import package_folder
from sm12x_plugin.engines import trial
from tests.engines import contracts


def as_a_nightly(engine, fake_card, folder, monkeypatch, edit=None):
    """The trial's process imports the engine with `edit`, a file and a replacement in it."""
    contracts.as_version(engine, contracts.UNSEEN_VERSIONS[2], monkeypatch)
    trial._try_once.cache_clear()
    monkeypatch.syspath_prepend(fake_card)
    if edit is None:
        return
    name, old, new = edit
    copy = folder / engine.package
    shutil.copytree(package_folder(engine.package), copy, copy_function=os.symlink)
    text = (copy / name).read_text()
    assert old in text
    (copy / name).unlink()
    (copy / name).write_text(text.replace(old, new))
    monkeypatch.syspath_prepend(folder)
