"""Time every public function and fit method, cold and warm, beside the peers. For Linux.

    make peers; . build/peers/bin/activate
    python benchmarks/speed.py [--full | --smoke] > speed.md
    python benchmarks/speed.py --only xbart 'bcf/*x20' --cores 1 --libraries bayescate --again

The default plan covers the speed targets, every function and every kind of input, in about 45
minutes on two cores. Each case is appended to the results file, so a rerun resumes. Progress goes
to stderr, and Markdown tables to stdout. grf needs R, which conda-forge has with it as r-grf.

With JAX_COMPILATION_CACHE_DIR set, reruns are quicker, and JAX libraries get no cold figures.
"""

import argparse
import fnmatch
import shutil
import sys
import time
from pathlib import Path

from records import Records
from timing import plan, report, runner


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    size, add = parser.add_mutually_exclusive_group(), parser.add_argument
    size.add_argument("--full", action="store_true", help="every combination, which takes days")
    size.add_argument("--smoke", action="store_true", help="every job once, on a tiny input")
    add("--only", nargs="+", default=["*"], help="patterns of a job, an input or job/input")
    add("--cores", type=int, nargs="+", help="only the cases with these numbers of cores")
    add("--libraries", nargs="+", default=plan.LIBRARIES, choices=plan.LIBRARIES)
    add("--again", action="store_true", help="also run the chosen cases that have results")
    add("--list", action="store_true", help="list the cases that would run, and stop")
    add("--report", action="store_true", help="print the tables, and run nothing")
    add("--timeout", type=float, default=600, help="seconds for each process")
    add("--rscript", default="Rscript")
    add("--results", type=Path, help="by default build/speed.jsonl, or build/speed-smoke.jsonl")
    options = parser.parse_args()
    cases = plan.FULL if options.full else plan.SMOKE if options.smoke else plan.DEFAULT
    options.cases = [case for case in dict.fromkeys(cases) if is_selected(case, options)]
    if not options.cases:
        parser.error("No case in this plan matches. See --list, and --full --list.")
    default_path = Path("build/speed-smoke.jsonl" if options.smoke else "build/speed.jsonl")
    options.results = options.results or default_path
    return options


def is_selected(case, options):
    names = [case.job, case.input, f"{case.job}/{case.input}"]
    matches = any(fnmatch.filter(names, pattern) for pattern in options.only)
    return matches and case.cores in (options.cores or [case.cores])


def get_label(case):
    return case._asdict() | {"settings": case.settings}


def find_latest_record(records, case):
    """The case's last record under its present settings. One of every method serves for fewer."""
    expected_label = get_label(case)
    if not case.every_method:
        del expected_label["every_method"]
    return records.find(expected_label)


def main():
    options = parse_arguments()
    records = Records(options.results)
    cases = [case for case in options.cases if case.library in options.libraries]
    cases = [case for case in cases if options.again or not find_latest_record(records, case)]
    if options.list:
        print(*(f"{case}: {case.settings}" for case in cases), sep="\n")
        return
    rscript = shutil.which(options.rscript)
    if not rscript and not options.report and any(case.library == "grf" for case in cases):
        print(f"Leaving out grf: {options.rscript} was not found. See --rscript.", file=sys.stderr)
        cases = [case for case in cases if case.library != "grf"]
    for number, case in enumerate([] if options.report else cases, 1):
        print(f"[{number}/{len(cases)}] {case}", end=": ", file=sys.stderr, flush=True)
        result = runner.run_case(case, options.timeout, rscript and Path(rscript).absolute())
        record = get_label(case) | {"time": time.strftime("%Y-%m-%d %H:%M")} | result
        records.append(record)
        problems = [
            f"{row['step']}: {row['failure']}" for row in report.tabulate_failures([record])
        ]
        print(f"{result['wall']:.0f} s", *problems, sep="\n    ", file=sys.stderr)
    print(
        report.format_report(
            list(filter(None, (find_latest_record(records, case) for case in options.cases)))
        )
    )


if __name__ == "__main__":
    main()
