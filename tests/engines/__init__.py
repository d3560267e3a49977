import pytest

pytest.register_assert_rewrite("tests.engines.verdicts", "tests.engines.whole_model")
