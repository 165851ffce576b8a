import re

import pytest

from bench import page


@pytest.mark.slow
def test_the_benchmark_measures_both_clients(tiny_model, capsys, chromium):
    assert page.main(["--model", str(tiny_model), "--rounds", "1", "--tokens", "8", "--threads", "1"]) == 0
    assert len(re.findall(r"\| (bare client|page) \| [1-9]", capsys.readouterr().out)) == 2
