"""Run the tutorial's code blocks, and save the figure of each block that an image link follows."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS_DIRECTORY = Path(__file__).parent
BLOCK_PATTERN = re.compile(r"```python\n(.*?)```\s*(?:!\[[^]]*\]\((images/\w+\.png)\))?", re.DOTALL)


def main() -> None:
    plt.switch_backend("Agg")
    namespace = {}
    tutorial = (DOCS_DIRECTORY / "tutorial.md").read_text("utf-8")
    for code, image_path in BLOCK_PATTERN.findall(tutorial):
        exec(code, namespace)
        if image_path:
            plt.savefig(DOCS_DIRECTORY / image_path, dpi=100)
        plt.close("all")


if __name__ == "__main__":
    main()
