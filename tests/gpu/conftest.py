import pytest
import triton


@pytest.fixture
def compiled(monkeypatch):
    """A list that grows by each kernel that Triton builds or loads from its cache on disk."""
    builds = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **build: builds.append(build["repr"])
    )
    return builds
