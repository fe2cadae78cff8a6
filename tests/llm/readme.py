"""The README's Python examples."""

import re
from pathlib import Path


def example(word):
    """The one that holds `word`."""
    text = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    [found] = [each for each in re.findall(r"(?s)```python\n(.*?)```", text) if word in each]
    return found
