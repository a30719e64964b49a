"""Markdown tables of the records, with the worst ratio first."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from timing.jobs import BAYESCATE, JOBS
from timing.plan import CACHED, COLD_STARTS, FORESTS, TARGET_SIZES

_PREAMBLE = """\
Times are seconds. A ratio is the peer's time over bayescate's, so under 1 is a loss, and the worst
comes first. "Warm" is the median of later calls. "Cold" is a new process's start, imports and first
fit. "Cached" is the same with the compilation cache filled. "Compilation" is the first fit less a
warm one. A method's "first" call follows the first fit. The error is the RMSE against the truth on
2,000 new rows or, failing that, the ATE's error. Memory is the peak up to the end of the first fit.

Categories and missing values that a peer cannot take are coded before its clock starts. A peer's
subgroup tree is scikit-learn's, and its policy tree is greedy where bayescate's is exact. stochtree
keeps its fitted rows' draws from the fit, and its averages are a Bayesian bootstrap of them. It
runs chains in turn. bartz takes an MCMC step in place of a sweep."""


class Target(NamedTuple):
    """`cores` of 0 means any number, and a `peer` of None means each one."""

    name: str
    jobs: list[str]
    inputs: list[str]
    goal: float | None
    measure: str = "warm"
    cores: int = 0
    peer: str | None = None
    step: str = "fit"


_PREDICTORS = ["xbart", "mcmc", *FORESTS, "bcf", "bart_rdd"]
TARGETS = [
    *(
        Target("Grow-from-root", ["xbart"], [name], goal, cores=1)
        for name, goal in zip(TARGET_SIZES, (4, 8, 10), strict=True)
    ),
    Target("Grow-from-root, one chain", ["xbart"], TARGET_SIZES[1:], 5, cores=2),
    Target("MCMC", ["mcmc"], TARGET_SIZES[:1], None, peer="bartz"),
    Target("MCMC", ["mcmc"], TARGET_SIZES[1:], 3, peer="bartz"),
    Target("MCMC", ["mcmc"], TARGET_SIZES, None, peer="stochtree"),
    Target("ESS a second", ["mcmc"], TARGET_SIZES, None, "ESS a second"),
    Target("Causal forest", FORESTS, TARGET_SIZES, 4, peer="grf"),
    Target("Prediction", _PREDICTORS, [*TARGET_SIZES, "5000x20"], 3, step="new rows"),
    Target("Cold start", COLD_STARTS, ["5000x20"], 2, "cold"),
    Target("Cold start, cached", COLD_STARTS, ["5000x20"], None, "cached"),
    Target("Compilation", ["compilation"], ["10000x20"], 2, "compilation"),
    Target("Compilation", ["mcmc"], ["1000x10"], 2, "compilation", peer="bartz"),
]


class Cell:
    """The libraries' records of one job, input and number of cores. What is absent is NaN."""

    def __init__(self, records):
        self.records = {record["library"]: record for record in records}
        self.label = {name: records[0][name] for name in ("job", "input", "cores")}
        self.peers = [name for name in self.records if name not in (BAYESCATE, CACHED)]

    def get_steps(self, library):
        return self.records.get(library, {}).get("steps", {})

    def get(self, library, measure, step="fit"):
        if measure == "cached":
            return self.get(CACHED if library == BAYESCATE else library, "cold")
        if measure == "cold":
            return self.get(library, "first", "import") + self.get(library, "first")
        if measure == "compilation":
            return self.get(library, "first") - self.get(library, "warm")
        if measure == "ESS a second":
            return self.get(library, "ess") / self.get(library, "warm")
        return self.get_steps(library).get(step, {}).get(measure, math.nan)

    def get_error(self, library):
        step = "new rows" if "new rows" in self.get_steps(BAYESCATE) else "ate"
        return self.get(library, "error", step)

    def compare_with_peer(self, measure, step="fit", peer=None):
        """bayescate's figure and a peer's, by default the fastest's."""
        timed = [name for name in self.peers if not math.isnan(self.get(name, measure, step))]
        peer = peer or min(timed, key=lambda name: self.get(name, measure, step), default="")
        value, peer_value = self.get(BAYESCATE, measure, step), self.get(peer, measure, step)
        ratio = value / peer_value if measure == "ESS a second" else peer_value / value
        return {"ratio": ratio, BAYESCATE: value, "peer": peer, "peer's": peer_value}


def _tabulate_targets(cells):
    for target in TARGETS:
        for cell in cells:
            job, name, cores = cell.label.values()
            if (
                job not in target.jobs
                or name not in target.inputs
                or target.cores not in (0, cores)
            ):
                continue
            for peer in cell.peers:
                if target.peer in (None, peer):
                    row = cell.compare_with_peer(target.measure, target.step, peer)
                    share = row["ratio"] / (target.goal or math.nan)
                    met = "" if math.isnan(share) else "yes" if share >= 1 else "NO"
                    goal = {"goal": target.goal or "", "met": met, "order": share}
                    yield {"target": target.name} | cell.label | row | goal


def _tabulate_warm_fits(cells):
    for cell in cells:
        row = cell.compare_with_peer("warm")
        errors = {"error": cell.get_error(BAYESCATE), "peer's error": cell.get_error(row["peer"])}
        memory = {
            "MB": cell.get(BAYESCATE, "peak MB"),
            "peer's MB": cell.get(row["peer"], "peak MB"),
        }
        settings = next(iter(cell.records.values()))["settings"]
        settings_text = ", ".join(f"{name} {value}" for name, value in settings.items())
        if cell.label["job"] != "compilation":
            yield cell.label | row | errors | memory | {"settings": settings_text}


def _tabulate_cold_fits(cells):
    for cell in cells:
        parts = {name: cell.get(BAYESCATE, name) for name in ("compilation", "cached")}
        yield cell.label | cell.compare_with_peer("cold") | parts


def _tabulate_mcmc(cells):
    for cell in cells:
        for library, record in cell.records.items():
            settings = record["settings"]
            if settings.get("sampler") == "mcmc" and library != CACHED:
                steps = settings["trees"] * (settings["warmup"] + settings["draws"])
                yield cell.label | {
                    "library": library,
                    "µs a tree's step": 1e6 * cell.get(library, "warm") / steps,
                    "ESS": cell.get(library, "ess"),
                    "ESS a second": cell.get(library, "ESS a second"),
                    "error": cell.get_error(library),
                }


def _tabulate_methods(cells):
    for cell in cells:
        for step in cell.get_steps(BAYESCATE):
            if step not in ("import", "fit"):
                row = cell.compare_with_peer("warm", step)
                firsts = {"first": BAYESCATE, "first, cached": CACHED, "peer's first": row["peer"]}
                row |= {name: cell.get(library, "first", step) for name, library in firsts.items()}
                sizes = {"file MB": BAYESCATE, "peer's file MB": row["peer"]}
                row |= {name: cell.get(library, "file MB", step) for name, library in sizes.items()}
                yield {"method": step} | cell.label | row


def _tabulate_imports(records):
    seconds = defaultdict(list)
    for record in records:
        if "import" in record["steps"] and record["library"] != CACHED:
            seconds[record["library"], record["cores"]].append(record["steps"]["import"]["first"])
    for (library, cores), values in sorted(seconds.items()):
        yield {"library": library, "cores": cores, "seconds": statistics.median(values)}


def tabulate_failures(records):
    for record in records:
        label = {name: record[name] for name in ("job", "input", "cores", "library")}
        for step, figures in [*record["steps"].items(), ("", record)]:
            if figures.get("failure"):
                yield label | {"step": step, "failure": figures["failure"][:200]}


def _tabulate_jobs(records):
    minutes = defaultdict(float)
    for record in records:
        minutes[record["job"]] += record["wall"] / 60
    for job, job_minutes in minutes.items():
        yield {"job": job, "minutes": job_minutes, "note": JOBS[job].note}
    yield {"job": "all", "minutes": sum(minutes.values()), "note": ""}


def _sort_worst_first(rows):
    """By ratio, or its share of the goal. Rows with neither follow, the slowest first."""

    def get_sort_key(row):
        order = row.pop("order", row["ratio"])
        return (1, -row[BAYESCATE]) if math.isnan(order) else (0, order)

    return sorted((row for row in rows if not math.isnan(row[BAYESCATE])), key=get_sort_key)


def _format_value(value):
    if not isinstance(value, float):
        return " ".join(str(value).replace("|", "/").split())
    return "" if math.isnan(value) else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _format_table(title, rows):
    rows = [{name: _format_value(value) for name, value in row.items()} for row in rows]
    if not rows:
        return ""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, ["---"] * len(names), *([row[name] for name in names] for row in rows)]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_report(records):
    if not records:
        return "No results yet."
    groups = defaultdict(list)
    for record in records:
        groups[record["job"], record["input"], record["cores"]].append(record)
    cells, times = [Cell(group) for group in groups.values()], [row["time"] for row in records]
    tables = {
        "Targets": _sort_worst_first(_tabulate_targets(cells)),
        "Fits, warm": _sort_worst_first(_tabulate_warm_fits(cells)),
        "Fits, cold": _sort_worst_first(_tabulate_cold_fits(cells)),
        "MCMC": _tabulate_mcmc(cells),
        "Methods, warm": _sort_worst_first(_tabulate_methods(cells)),
        "A process's start and imports": _tabulate_imports(records),
        "Failures and timeouts": tabulate_failures(records),
        "Jobs": _tabulate_jobs(records),
    }
    heading = f"# Speed\n\nMeasured from {min(times)} to {max(times)}.\n\n{_PREAMBLE}\n"
    return heading + "".join(_format_table(title, rows) for title, rows in tables.items())
