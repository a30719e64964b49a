"""Which cases run: jobs crossed with inputs, cores and libraries."""

import os
from typing import NamedTuple

from timing.inputs import INPUTS
from timing.jobs import BAYESCATE, JOBS

CACHED = f"{BAYESCATE}-cached"
"""bayescate again, in a process that finds its compilation cache filled."""
LIBRARIES = [
    BAYESCATE,
    CACHED,
    *sorted({name for job in JOBS.values() for name in job.fits} - {BAYESCATE}),
]
CORE_COUNT = len(os.sched_getaffinity(0))


class Case(NamedTuple):
    """One process. Without `every_method`, it times the fit, its predictions and its ATE."""

    job: str
    input: str
    cores: int
    library: str
    every_method: bool

    @property
    def settings(self):
        return JOBS[self.job].get_settings(self.input)

    def __str__(self):
        unit = "cores" if self.cores > 1 else "core"
        return f"{self.job}/{self.input}, {self.cores} {unit}, {self.library}"


def _list_cases(jobs, inputs, cores=(CORE_COUNT,), every_method=False, without=(CACHED,)):
    return [
        Case(job, name, count, library, every_method)
        for job in jobs
        for name in inputs
        for count in sorted(set(cores))
        for library in (*JOBS[job].fits, CACHED)
        if JOBS[job].supports_input(name) and library not in without
    ]


TARGET_SIZES = ["1000x10", "10000x20", "100000x20"]
COLD_STARTS = ["bcf", "bart_rdd", "causal_forest"]
FORESTS = ["causal_forest_given", "causal_forest"]
_MAIN = ["xbart", "aipw", "dr_learner", "local_polynomial"]
_NAMED = ["mcmc", "compilation", "bart", *_MAIN, *COLD_STARTS, *FORESTS]
_OTHERS = [job for job in JOBS if job not in _NAMED]
_IRREGULAR_INPUTS = ["5000x200", "binary-5000x40", "categories-5000x12", "missing-5000x20"]

DEFAULT = [
    # The targets.
    *_list_cases(["xbart"], TARGET_SIZES, [1]),
    *_list_cases(["xbart"], TARGET_SIZES[1:], [min(2, CORE_COUNT)]),
    *_list_cases(["mcmc"], TARGET_SIZES, [1]),
    *_list_cases(["compilation"], ["10000x20"], [1]),
    *_list_cases(FORESTS, TARGET_SIZES, without=[CACHED, "econml"]),
    *_list_cases(FORESTS[:1], ["10000x20"], [1], without=[CACHED, "econml"]),
    *(
        case._replace(every_method=case.library != CACHED)
        for case in _list_cases(COLD_STARTS, ["5000x20"], without=[])
    ),
    # Every other function.
    *_list_cases(_MAIN, ["5000x20"], every_method=True),
    *_list_cases(_OTHERS, ["5000x5"]),
    # Other inputs.
    *_list_cases(["xbart"], ["300x5", *_IRREGULAR_INPUTS, "1000000x5", "motorcycle"]),
    *_list_cases(["causal_forest"], ["5000x200", "categories-5000x12", "401k"]),
    *_list_cases(
        ["bart", "dr_learner"], ["200000x5"], every_method=True, without=[CACHED, "bartz"]
    ),
    *_list_cases(["aipw", "dr_learner"], ["steps-5000x10"]),
    *_list_cases(["local_polynomial"], ["1000000x5", "probation"]),
]
FULL = _list_cases(
    JOBS, [k for k in INPUTS if INPUTS[k].tier != "smoke"], [1, CORE_COUNT], True, without=[]
)
SMOKE = [
    *_list_cases(JOBS, ["tiny"], every_method=True),
    *_list_cases(["xbart", "causal_forest_given"], ["tiny-mixed"], without=[]),
]
