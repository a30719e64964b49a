import functools
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import bayescate as bc

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]

PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text("utf-8")
]


def simulate_dataset(name, row_count=1000):
    """Simulate a substitute for the public data set `name`, with the columns that the pages use."""
    rng = np.random.default_rng(0)
    if name == "probation":
        x, grade = rng.normal(size=row_count), rng.integers(1, 100, row_count)
        outcome = (x > 0) * grade / 50 - x + rng.normal(size=row_count)
        columns = {"X": x, "T": x > 0, "nextGPA": outcome, "hsgrade_pct": grade}
        columns |= {"age_at_entry": rng.integers(18, 21, row_count)}
        return pd.DataFrame(columns | {"loc_campus3": rng.integers(2, size=row_count)})
    names = ["age", "inc", "educ", "fsize", "marr", "twoearn", "db", "pira", "hown", "noise"]
    frame = pd.DataFrame(rng.normal(size=(2 * row_count, 10)), columns=names)
    eligible = rng.integers(2, size=2 * row_count)
    return frame.assign(e401=eligible, net_tfa=8000 * (eligible * frame["inc"] + frame["noise"]))


def read_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def memoize_estimator(estimator):
    """Reuse the fit for equal data and options. Fits are immutable and determined by the seed."""
    fits = {}

    @functools.wraps(estimator)
    def get_fit(data, **options):
        key = data.to_csv(), repr(sorted(options.items()))
        if key not in fits:
            fits[key] = estimator(data, **options)
        return fits[key]

    return get_fit


@pytest.fixture(scope="module")
def memoized_estimators():
    """The slow estimators that several pages call with the same arguments."""
    return {name: memoize_estimator(getattr(bc, name)) for name in ("bcf", "bart_rdd")}


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.allow_unconverged
def test_code_blocks_run(page, memoized_estimators, monkeypatch, tmp_path):
    for name, estimator in memoized_estimators.items():
        monkeypatch.setattr(bc, name, estimator)
    monkeypatch.setattr(bc.datasets, "load", simulate_dataset)
    monkeypatch.chdir(tmp_path)
    assert read_code_blocks(page)
    exec("\n".join(read_code_blocks(page)), {})
    plt.close("all")


def test_each_case_study_has_at_most_fifteen_lines():
    assert max(len(block.splitlines()) for block in read_code_blocks("docs/examples.md")) <= 15
