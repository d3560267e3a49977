import pytest

pytest.register_assert_rewrite("tests.engines.whole_model")
