"""A long study's results, saved as they come so that a rerun resumes."""

import argparse
import json
import time
from pathlib import Path

import pandas as pd


def create_study_parser(description, methods, replications, name):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--methods", nargs="*", default=list(methods), choices=list(methods))
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--replications", type=int, default=replications)
    parser.add_argument("--results", type=Path, default=Path(f"build/{name}.jsonl"))
    return parser


class Records:
    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.path, self.rows = path, [json.loads(line) for line in path.read_text().splitlines()]

    def find(self, label):
        """The last row with this label, or None."""
        return next((row for row in reversed(self.rows) if label.items() <= row.items()), None)

    def append(self, row):
        self.rows.append(row)
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)

    def add(self, label, measure):
        """Run `measure` and store its metrics, unless `label` already has a row."""
        if self.find(label):
            return
        start_time = time.perf_counter()
        metrics = measure() | {"seconds": time.perf_counter() - start_time}
        self.append(label | {name: float(value) for name, value in metrics.items()})

    def to_frame(self):
        return pd.DataFrame(self.rows)
