"""Bin edges, and the encoding of columns as bins."""

import numpy as np
import pandas as pd
import pytest

import bayescate as bc
from bayescate.data import columns
from bayescate.data.binning import choose_edges, find_shortest_decimal
from bayescate.data.columns import iterate_coded_columns, read_column
from bayescate.data.schema import Schema


def test_few_values_each_get_a_bin():
    close = [1.0, np.nextafter(1.0, 2), np.nextafter(np.nextafter(1.0, 2), 2), 7.0]
    assert np.searchsorted(choose_edges(np.repeat(close, 9), 62), close).tolist() == [0, 1, 2, 3]


def test_a_mass_point_takes_one_bin_and_leaves_the_rest():
    values = np.concatenate([np.zeros(9700), np.random.default_rng(0).normal(size=300)])
    bins = np.searchsorted(choose_edges(values, 62), values)
    assert np.sum(bins == bins[0]) == 9700
    assert len(set(bins)) == 63


def test_an_outlier_moves_no_cut_and_a_long_tail_is_resolved():
    values = np.random.default_rng(0).lognormal(size=10_000)
    assert np.sum(choose_edges(values, 62) > np.quantile(values, 62 / 63)) >= 5
    columns = (np.append(values, top) for top in (values.max() + 1, 1e12))
    mild, spiked = (np.searchsorted(choose_edges(column, 62), column) for column in columns)
    np.testing.assert_array_equal(spiked, mild)
    # Half of the cuts follow the quantiles, so no bin is twice an even share.
    assert np.bincount(spiked).max() < 2 * 10_000 / 62


def test_an_edge_is_placed_at_a_step_in_the_outcome_but_not_at_noise():
    values, noise = np.random.default_rng(0).normal(size=(2, 5000))
    np.testing.assert_array_equal(choose_edges(values, 62, noise), choose_edges(values, 62))
    edges = choose_edges(values, 62, 2 * (values > 0.317) + noise / 10)
    bins = np.searchsorted(edges, values)
    assert len(edges) <= 62
    assert bins[values <= 0.317].max() < bins[values > 0.317].min()


@pytest.mark.parametrize("rows", [1, 600, 30_000])
def test_columns_read_together_are_as_if_read_one_by_one(rows, frame):
    mixed = frame.assign(
        flag=frame["z"] == 1,
        small=frame["y"].astype("float32"),
        huge=frame["age"] + 2**62,
        gaps=frame["age"].astype("Int64"),
    )
    codings = [read_column(values, name == "owner") for name, values in mixed.items()]
    new = mixed.iloc[np.arange(rows) % len(mixed), ::-1]
    for coding, actual in zip(codings, iterate_coded_columns(codings, new), strict=True):
        expected = getattr(coding, "to_floats", coding.encode)(new[coding.name])
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("value_counts", "expected"),
    [
        ([2, 50], (0, 4)),
        ([2, 50, 3, 7], (3, 16)),
        ([2] * 8 + [7, 50], (8, 4)),
        ([7, 50, 15, 16], (2, 16)),
    ],
)
def test_columns_with_few_values_are_packed_and_keep_their_bins(value_counts, expected):
    columns = {f"x{k}": np.arange(200) % count for k, count in enumerate(value_counts)}
    frame = pd.DataFrame(columns)
    schema = Schema.from_table(frame, frame, None, None, 64)
    features = schema.encode(frame)
    assert (features.num_narrow, features.narrow_width) == expected
    assert (features.bins[features.num_wide :] < features.narrow_width).all()
    bins = features.bins[schema.get_feature_indices(columns)]
    np.testing.assert_array_equal(bins, frame.T + 1)


def test_columns_binned_in_threads_match_those_binned_in_sequence(frame, monkeypatch):
    def bin_covariates():
        prepared = bc.bart.prepare(frame, "y", covariates=["region", "income", "z", "score"])
        return prepared.problem.data.features.bins

    expected = bin_covariates()
    monkeypatch.setattr("bayescate.data.columns._MAX_BATCH_ROWS", 0)
    np.testing.assert_array_equal(bin_covariates(), expected)
    with pytest.raises(bc.InputError, match=r"'income'.*infinit"):
        bc.bart.prepare(frame.assign(income=np.inf), "y", covariates=["score", "income"])


def transform_monotonically(generator, values):
    """A random increasing function, with steps of very different sizes."""
    distinct, index = np.unique(values, return_inverse=True)
    levels = np.cumsum(generator.lognormal(0, 3, len(distinct)))
    return np.where(np.isnan(values), np.nan, levels[index])


def compute_bins(values, outcome, max_bins):
    series = pd.Series(values)
    coding = read_column(series, False)
    return coding.fit_edges(coding.to_floats(series), max_bins, outcome).encode(series)


@pytest.mark.parametrize("seed", range(20))
def test_an_increasing_transform_of_a_covariate_leaves_its_bins_unchanged(seed):
    generator = np.random.default_rng(seed)
    max_bins, outcome = int(generator.choice([16, 64, 256])), generator.normal(size=2000)
    values = generator.lognormal(size=2000)
    values[generator.random(2000) < 0.05] = np.nan
    outcome += values > 1
    few_values = np.floor((max_bins - 2) * pd.Series(values).rank(pct=True).to_numpy() ** 3)
    for column in (few_values, values.round(2), values):
        linear = 10 ** generator.uniform(-12, 12) * (column + generator.normal(0, 1000))
        for changed in (transform_monotonically(generator, column), linear):
            np.testing.assert_array_equal(
                compute_bins(changed, outcome, max_bins), compute_bins(column, outcome, max_bins)
            )


@pytest.mark.parametrize(
    ("low", "high", "cut"),
    [(19, 20, 19), (0, 100, 0), (1234.56, 1410, 1300), (-0.31, -0.29, -0.3), (1e-9, 1.5e-9, 1e-9)],
)
def test_cuts_are_the_shortest_decimals(low, high, cut):
    assert find_shortest_decimal(low, high) == cut


@pytest.mark.parametrize("scale", [1e-310, 1.0, 1e290])
def test_many_rows_get_the_bins_of_a_binary_search(scale):
    generator = np.random.default_rng(0)
    edges = np.unique(generator.standard_t(3, 200)) * scale
    near_edges = [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)]
    values = np.concatenate([generator.standard_t(2, 5000) * scale, *near_edges, [-1e308, 1e308]])
    result = columns.OrderedColumn("x", edges, True).encode(pd.Series([*values, np.nan]))
    np.testing.assert_array_equal(result, [*(1 + np.searchsorted(edges, values)), 0])
