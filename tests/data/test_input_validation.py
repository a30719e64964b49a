"""Invalid data raise an `InputError` that names the cause."""

import every_estimator as every
import numpy as np
import pytest

import bayescate as bc


def corrupt_column(frame, name, value, count=3):
    return frame.assign(**{name: [value] * count + frame[name].tolist()[count:]})


def use_decimal_commas(frame, name):
    text = frame[name].map(lambda value: f"{value:.3f}".replace(".", ","), na_action="ignore")
    return frame.assign(**{name: text})


def corrupt_treatment_labels(frame, invalid_label):
    return corrupt_column(
        frame.assign(z=frame["z"].map({0: "placebo", 1: "drug"})), "z", invalid_label, 9
    )


@pytest.mark.parametrize("name", every.ALL)
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: (corrupt_column(f, "y", -np.inf), {}), "outcome 'y' is infinite in 3 rows"),
        (lambda f: (corrupt_column(f, "y", "."), {}), r"such as '\.' in 3 rows.*na_values"),
        (lambda f: (use_decimal_commas(f, "y"), {}), "outcome 'y' must hold numbers.*decimal=','"),
        (
            lambda f: (use_decimal_commas(f, "income"), {}),
            "'income' looks like numbers.*decimal=','",
        ),
        (lambda f: (use_decimal_commas(f.assign(age=f["age"] % 5 / 2), "age"), {}), "decimal=','"),
        (
            lambda f: (corrupt_column(f.assign(age=f["age"] % 5), "age", "."), {}),
            r"'age' looks.*'\.'",
        ),
        (lambda f: (corrupt_column(f, "y", {}), {}), "outcome 'y' must hold real numbers.* a dict"),
        (lambda f: (corrupt_column(f, "age", np.inf), {}), "'age' is infinite in 3 rows"),
        (lambda f: (corrupt_column(f, "income", "."), {}), r"numbers held as text.*'\.'"),
        (lambda f: (f.assign(region=[f"id{i}" for i in range(600)]), {}), "600 levels.*identifier"),
        (
            lambda f: (f.assign(age=[[1]] * 600), {}),
            "'age' must hold real numbers, times or labels",
        ),
        (
            lambda f: (f.assign(age=[f"{a % 28 + 1}/03/2020" for a in f["age"]]), {}),
            "dates held as",
        ),
        (lambda f: (f.assign(y=2.0), {}), "is 2 in every row"),
        (lambda f: (f[:5], {}), "5 rows"),
        (lambda f: (f[:0], {}), "0 rows"),
        (lambda f: (f, {"outcome": f["y"].sort_values()}), "index of outcome differs"),
        (lambda f: (f, {"outcome": f["y"].to_numpy()[1:]}), "599 values"),
        (lambda f: (f, {"outcome": None}), "outcome must be a column name or a vector"),
        (lambda f: (f, {"covariates": ["age", "y"]}), "'y' is the same as the outcome"),
        (lambda f: (f, {"covariates": ["age", "age"]}), "'age' more than once"),
        (lambda f: (f, {"covariates": ["Incme"]}), "Did you mean 'income'"),
        (lambda f: (f, {"categorical": ["score"]}), "no column 'score' in the covariates"),
        (lambda f: (f["age"], {}), "2-D array"),
        (lambda f: (f, {"outcome": "yy"}), "Did you mean 'y'"),
        (lambda f: (f, {"random_state": 1}), "random_state=. Use seed="),
        (lambda f: (f, {"missing": "Drop"}), "Did you mean 'drop'"),
        (lambda f: (f, {"seed": 1.5}), "seed must be an integer"),
    ],
)
def test_invalid_input_is_rejected_before_compiling(name, frame, corrupt, message, compilations):
    data, changes = corrupt(frame)
    with pytest.raises(bc.InputError, match=message):
        every.fit_estimator(name, data, **changes)
    assert not compilations


@pytest.mark.parametrize("name", every.WITH_ARMS)
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: (f.assign(z=f["z"] + 1), {}), "treated=2"),
        (lambda f: (f, {"treated": "yes"}), "treated='yes' is neither"),
        (lambda f: (corrupt_column(f, "z", 2), {}), "two levels, but has 3|level 2 in 3 rows"),
        (
            lambda f: (corrupt_column(f, "z", ".", 9), {}),
            r"'z' looks like numbers held as text.*'\.'",
        ),
        (
            lambda f: (corrupt_treatment_labels(f, "Drug"), {"treated": "drug"}),
            "'Drug', 'drug', which differ only",
        ),
        (
            lambda f: (corrupt_treatment_labels(f, "drug "), {}),
            "'drug ', 'drug', which differ only in case, spaces",
        ),
        (lambda f: (corrupt_column(f, "z", None), {}), "treatment 'z' is missing in 3"),
        (lambda f: (f.assign(z=0), {}), "two levels, but has 1"),
        (lambda f: (corrupt_column(f.assign(z=0), "z", 1, 1), {}), "1 treated and 599 control"),
        (lambda f: (f, {"covariates": None}), "Name the covariates"),
        (lambda f: (f, {"covariates": ["age", "z"]}), "same as the treatment"),
        (lambda f: (f, {"propensity": 1.5}), "propensity must be"),
        (lambda f: (f, {"propensity": "age"}), r"outside \[0, 1\] in 600 rows"),
    ],
)
def test_invalid_causal_input_is_rejected(name, frame, corrupt, message):
    data, changes = corrupt(frame)
    with pytest.raises(bc.InputError, match=message):
        every.fit_estimator(name, data, **changes)


def test_a_respelt_level_does_not_become_a_third_arm(frame):
    with pytest.raises(bc.InputError, match="differ only in case"):
        every.fit_estimator("aipw", corrupt_treatment_labels(frame, "DRUG"), control="placebo")


def test_a_few_codes_in_text_stay_labels(frame):
    codes = frame["region"].map({"east": "1", "north": "2", "south": "3", "west": "4+"})
    every.assert_all_close(
        every.compute_arrays("bart", frame.assign(region=codes)), every.get_default_arrays("bart")
    )
    declared = every.compute_arrays(
        "bart",
        frame.assign(region=codes.replace("1", ".").replace("4+", "4")),
        categorical="region",
    )
    every.assert_all_close(declared, every.get_default_arrays("bart"))


def test_a_transformed_outcome_is_not_adjusted_for_itself(frame):
    data = frame[["age", "y"]]
    with pytest.raises(bc.InputError, match="'y' is the same as the outcome variable, or a recod"):
        bc.xbcf(data, np.exp(-data["y"].to_numpy()), frame["z"])
    with pytest.raises(bc.InputError, match="comes from the column 'y'"):
        bc.xbcf(data, data["y"].clip(upper=5), frame["z"])
