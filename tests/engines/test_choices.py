"""Doctor's tables of the engines' own choices."""

import pytest

from sm12x_plugin.engines import choices
from sm12x_plugin.engines.sglang import compat as sglang
from sm12x_plugin.engines.vllm import compat as vllm


@pytest.mark.parametrize("engine", [vllm.ENGINE, sglang.ENGINE], ids=lambda e: e.package)
def test_every_tested_release_has_been_recorded_for_every_case(engine):
    table = choices.rows_of(engine)
    cases = {release: {key[:3] for key in rows} for release, rows in table.items()}
    assert cases == dict.fromkeys(engine.tested, cases[engine.tested[-1]])
