"""What is timed: each job's function in every library, and the settings that they all share."""

from dataclasses import dataclass, field

from timing.inputs import INPUTS

BAYESCATE = "bayescate"


@dataclass(frozen=True)
class Job:
    """A fit and its methods.

    Attributes
    ----------
    fits
        The function to call in each library's module.
    defaults, changes
        The settings, and their changes for a tier of inputs or for one input.
    needs
        What the input must offer: "complete" covariates, or the "truth".
    """

    design: str
    fits: dict[str, str]
    defaults: dict = field(default_factory=dict)
    changes: dict[str, dict] = field(default_factory=dict)
    needs: str | None = None
    note: str = ""

    def get_settings(self, name):
        return self.defaults | self.changes.get(INPUTS[name].tier, {}) | self.changes.get(name, {})

    def supports_input(self, name):
        shape = INPUTS[name]
        requirements = {
            None: True,
            "complete": "missing" not in shape.kinds,
            "truth": shape.rows > 0,
        }
        return self.design in shape.designs and requirements[self.needs]


def _make_gfr_schedule(chains, warmup, draws):
    return {"sampler": "gfr", "chains": chains, "warmup": warmup, "draws": draws}


def _make_warm_start_schedule(chains, sweeps, warmup, draws, thin=1):
    schedule = {"chains": chains, "sweeps": sweeps, "warmup": warmup, "draws": draws, "thin": thin}
    return {"sampler": "warm_start"} | schedule


def _make_equal_schedule(steps):
    return {"warmup": steps, "draws": steps}


_FEWER_SWEEPS = {
    "medium": {"chains": 1, "warmup": 3, "draws": 5},
    "large": {"chains": 1, "warmup": 2, "draws": 4},
    "huge": {"chains": 1, "warmup": 1, "draws": 2, "trees": 10},
    "smoke": {"chains": 1, "warmup": 2, "draws": 4, "trees": 10},
}
_FEWER_STEPS = {
    "medium": _make_warm_start_schedule(2, 1, 25, 25),
    "large": _make_warm_start_schedule(2, 1, 10, 10) | {"trees": 20},
    "huge": _make_warm_start_schedule(2, 1, 2, 4) | {"trees": 10},
    "smoke": _make_warm_start_schedule(2, 1, 4, 6) | {"trees": 10},
}
_FEWER_STEPS_TWO_FORESTS = {
    tier: changes | ({"effect_trees": changes["trees"] // 2} if "trees" in changes else {})
    for tier, changes in _FEWER_STEPS.items()
}
_FEWER_TREES = {"medium": {"trees": 200}} | {k: {"trees": 50} for k in ("large", "huge", "smoke")}
_XBART_PRIOR = {"trees": 100, "alpha": 0.95, "beta": 1.25, "min_leaf": 5}
_BART = {"stochtree": "bart", "bartz": "bart"}
_FOREST = {BAYESCATE: "causal_forest", "grf": "causal_forest"}
_LEARNER = "The peer uses LightGBM's defaults. Cross-fitting has five folds."
_NOT_CROSS_FITTED = "The peer uses LightGBM's defaults, and cross-fits no scores for averages."

JOBS = {
    "xbart": Job(
        "regression",
        {BAYESCATE: "xbart", "stochtree": "bart"},
        _XBART_PRIOR | _make_gfr_schedule(1, 15, 25),
        _FEWER_SWEEPS | {"10000x20": _make_gfr_schedule(1, 15, 25)},
    ),
    "mcmc": Job(
        "regression",
        {BAYESCATE: "bart"} | _BART,
        {"trees": 200, "sampler": "mcmc", "chains": 1} | _make_equal_schedule(1000),
        {
            "medium": _make_equal_schedule(100),
            "10000x20": _make_equal_schedule(600),
            "large": _make_equal_schedule(50),
            "huge": _make_equal_schedule(10) | {"trees": 50},
            "smoke": _make_equal_schedule(10) | {"trees": 10},
        },
        note="From single leaves. The ESS is the median over 200 new rows, and rough under 10.",
    ),
    "compilation": Job(
        "regression",
        {BAYESCATE: "xbart", "bartz": "bart"},
        _XBART_PRIOR | _make_gfr_schedule(1, 2, 2),
        {"smoke": {"trees": 10}},
        note="Only its first call less a later one means anything: bartz takes MCMC steps.",
    ),
    "bart": Job(
        "regression",
        {BAYESCATE: "bart"} | _BART,
        {"trees": 200} | _make_warm_start_schedule(4, 4, 300, 250, 2),
        _FEWER_STEPS,
    ),
    "bcf": Job(
        "effect",
        {BAYESCATE: "bcf", "stochtree": "bcf", "bartz": "bcf"},
        {"trees": 150, "effect_trees": 50} | _make_warm_start_schedule(8, 4, 300, 125, 4),
        _FEWER_STEPS_TWO_FORESTS,
        note="Each library estimates its own propensity, at a cost that the settings do not cut. "
        "bartz has none, so it gets a probit BART of 50 trees and 2,000 steps, as in bayescate.",
    ),
    "xbcf": Job(
        "effect",
        {BAYESCATE: "xbcf", "stochtree": "bcf"},
        {"trees": 30, "effect_trees": 10, "alpha": 0.95, "beta": 1.25, "propensity": "given"}
        | _make_gfr_schedule(1, 0, 60),
        {tier: {"draws": 6 if tier != "medium" else 20} for tier in _FEWER_SWEEPS},
        needs="truth",
        note="stochtree cannot discard a BCF's first sweeps, so neither library does.",
    ),
    "bart_rdd": Job(
        "cutoff",
        {BAYESCATE: "bart_rdd", "stochtree": "barddt"},
        {"trees": 50, "effect_trees": 20} | _make_warm_start_schedule(4, 4, 200, 200, 2),
        _FEWER_STEPS_TWO_FORESTS,
        note="The peer is BART with the BARDDT leaf basis and both forests' trees. It fits every "
        "row, and bayescate those in the strip that it chooses.",
    ),
    "barddt": Job(
        "cutoff",
        {BAYESCATE: "barddt", "stochtree": "barddt"},
        {"trees": 50} | _make_warm_start_schedule(2, 2, 100, 100),
        _FEWER_STEPS,
    ),
    "bart_rdd_paper": Job(
        "cutoff",
        {BAYESCATE: "bart_rdd"},
        {"preset": "paper", "bandwidth": 0.1} | _make_gfr_schedule(2, 10, 20),
        _FEWER_SWEEPS,
    ),
    **{
        name: Job("cutoff", {BAYESCATE: name}, _make_gfr_schedule(2, 10, 20), _FEWER_SWEEPS)
        for name in ("s_bart_rdd", "t_bart_rdd", "bcf_rdd")
    },
    "spline_rdd": Job(
        "cutoff",
        {BAYESCATE: "spline_rdd"},
        {"chains": 2} | _make_equal_schedule(200),
        {tier: _make_equal_schedule(20) for tier in _FEWER_STEPS},
        needs="complete",
    ),
    "local_polynomial": Job(
        "cutoff", {BAYESCATE: "local_polynomial", "rdrobust": "local_polynomial"}, needs="complete"
    ),
    "check_rdd": Job(
        "cutoff",
        {BAYESCATE: "check_rdd", "rdrobust": "check_rdd"},
        {"placebo_cutoffs": [-0.3, 0.2], "donut_radii": [0.02, 0.05], "bandwidths": [0.2, 0.4]},
        needs="complete",
        note="The peer is a loop over rdrobust, without the test of the density.",
    ),
    "rdd_sensitivity": Job(
        "cutoff",
        {BAYESCATE: "rdd_sensitivity"},
        {"bandwidth": 0.4, "bandwidths": [0.3], "min_sides": [10]}
        | _make_warm_start_schedule(2, 1, 25, 25),
        {"smoke": _make_warm_start_schedule(2, 1, 4, 6)},
    ),
    "elicit_bandwidth": Job(
        "cutoff", {BAYESCATE: "elicit_bandwidth"}, {"grid": [0.1, 0.2], "replications": 2}
    ),
    "causal_forest": Job(
        "effect",
        _FOREST,
        {"trees": 2000, "centring": "default"},
        _FEWER_TREES,
        note="The fit includes an interval for every row. Each library centres in its own way.",
    ),
    "causal_forest_given": Job(
        "effect",
        _FOREST | {"econml": "causal_forest"},
        {"trees": 2000, "centring": "given"},
        _FEWER_TREES,
        needs="truth",
        note="The fit includes an interval for every row. All get the true nuisances.",
    ),
    "causal_tree": Job("effect", {BAYESCATE: "causal_tree"}),
    "aipw": Job("effect", {BAYESCATE: "aipw", "doubleml": "aipw"}, note=_LEARNER),
    **{
        f"{letter}_learner": Job(
            "effect",
            dict.fromkeys([BAYESCATE, "econml"], f"{letter}_learner"),
            note=_LEARNER if "r" in letter else _NOT_CROSS_FITTED,
        )
        for letter in ("s", "t", "x", "r", "dr")
    },
    "compare": Job(
        "effect",
        {BAYESCATE: "compare", "econml": "compare"},
        note="Nuisances, calibration and both RATEs of given predictions. The peer is DRTester.",
    ),
    "study": Job(
        "cutoff",
        {BAYESCATE: "study"},
        {"replications": 100},
        {tier: {"replications": 4} for tier in _FEWER_STEPS},
        needs="truth",
        note="Of local_polynomial, on a design of as many rows as the input.",
    ),
}
