import pytest
import triton
from filelock import FileLock


@pytest.fixture
def compiled(monkeypatch):
    """A list that grows by each kernel that Triton builds or loads from its cache on disk."""
    builds = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **build: builds.append(build["repr"])
    )
    return builds


@pytest.fixture(scope="session")
def trained_model(pytestconfig):
    """Kept in pytest's cache, as it takes a minute and both engines' tests want it."""
    from tests.gpu import trained

    root = pytestconfig.cache.mkdir("trained-deepseek")
    with FileLock(root / "lock"):
        if not (root / "done").exists():
            loss = trained.train(root / "model")
            assert loss < 2, "it has learnt little: a guess has a loss of 6.2"
            (root / "done").touch()
    return root / "model"
