"""When the plugin turns to pip's CUDA toolkit, and what it says if it cannot."""

import os
import shutil
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from sm12x_plugin.core import toolkit

WHEELS = dict.fromkeys(
    ["nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt"], "13.0.88"
) | {"nvidia-cuda-cccl": "13.3.5", "nvidia-curand": "10.4.0"}


def write_program(file, output=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\necho '{output}'\n")
    file.chmod(0o755)


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """A machine with g++ and these wheels, and no toolkit of its own."""
    versions, site = dict(WHEELS), tmp_path / "site packages"
    for file in ("bin/nvcc", "lib/libcudart.so.13", "include/cuda.h"):
        write_program(site / "nvidia/cu13" / file)
    write_program(tmp_path / "bin/g++")

    def version(name):
        if name not in versions:
            raise metadata.PackageNotFoundError(name)
        return versions[name]

    kept = {"PATH": str(tmp_path / "bin"), "SM12X_CACHE_DIR": str(tmp_path / "cache")}
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.setattr(toolkit, "_DEFAULT_HOME", tmp_path / "usr/local/cuda")
    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(
        metadata, "distribution", lambda name: SimpleNamespace(locate_file=site.joinpath)
    )
    return versions


def use_wheels():
    return toolkit.use_wheels.__wrapped__()


def test_without_a_toolkit_cuda_home_has_the_layout_that_linkers_expect(wheels):
    assert "links to pip's toolkit" in use_wheels()[1]
    home = Path(os.environ["CUDA_HOME"])
    for file in ("bin/nvcc", "include/cuda.h", "lib64/libcudart.so", "lib64/stubs/libcuda.so"):
        assert (home / file).is_file()
    assert use_wheels() and Path(os.environ["CUDA_HOME"]) == home


def test_a_home_of_ours_from_another_node_is_made_again(wheels):
    use_wheels()
    shutil.rmtree(home := Path(os.environ["CUDA_HOME"]))
    assert use_wheels() and (home / "bin/nvcc").is_file()


@pytest.mark.parametrize("keeps_content", [False, True])
def test_a_copy_of_the_cache_that_has_lost_its_links_is_mended(wheels, tmp_path, keeps_content):
    use_wheels()
    (home := Path(os.environ["CUDA_HOME"])).rename(original := tmp_path / "original")

    def links(folder, names):
        return [name for name in names if Path(folder, name).is_symlink() and not keeps_content]

    shutil.copytree(original, home, ignore=links, ignore_dangling_symlinks=True)
    assert "links to pip's toolkit" in use_wheels()[1]
    assert all((home / name).is_symlink() for name in ("bin/nvcc", "include", "lib64/libcudart.so"))


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_the_users_own_setting_wins_even_if_it_is_wrong(wheels, variable):
    os.environ[variable] = "/no/such/folder"
    before = dict(os.environ)
    assert use_wheels() is None and os.environ == before


@pytest.mark.parametrize("where", ["bin/nvcc", "usr/local/cuda/bin/nvcc"])
@pytest.mark.parametrize(("release", "kept"), [("13.0", True), ("12.9", True), ("12.0", False)])
def test_the_machines_toolkit_stays_if_it_knows_the_card(wheels, tmp_path, where, release, kept):
    write_program(tmp_path / where, f"Cuda compilation tools, release {release}, V{release}.1")
    use_wheels()
    assert ("CUDA_HOME" not in os.environ) is kept


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"nvidia-cuda-cccl": None}, "Run pip install nvidia-cuda-cccl"),
        ({"nvidia-nvvm": None}, "Run pip install 'nvidia-nvvm==13.0.*'"),
        ({"nvidia-cuda-nvcc": "13.5.37"}, "Run pip install 'nvidia-cuda-nvcc==13.0.*'"),
        ({"nvidia-cuda-runtime": None}, "point CUDA_HOME at it."),
    ],
)
def test_a_piece_that_is_missing_or_of_another_release_is_named(wheels, changes, remedy):
    for name, version in changes.items():
        wheels.update({name: version}) if version else wheels.pop(name)
    assert use_wheels()[1].endswith(remedy) and "CUDA_HOME" not in os.environ


def test_a_piece_that_few_modules_need_is_named_and_the_rest_is_used(wheels):
    del wheels["nvidia-curand"]
    assert use_wheels()[1].endswith("pip install nvidia-curand") and toolkit.is_pips()


def test_a_missing_host_compiler_is_named(wheels, tmp_path):
    (tmp_path / "bin/g++").unlink()
    assert "Install g++" in use_wheels()[1] and "CUDA_HOME" not in os.environ


def test_a_cache_folder_that_cannot_be_made_does_not_stop_the_server(wheels, tmp_path):
    (tmp_path / "cache").touch()
    assert "Set SM12X_CACHE_DIR" in use_wheels()[1] and "CUDA_HOME" not in os.environ
