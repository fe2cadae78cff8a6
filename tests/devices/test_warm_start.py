"""An exported cache lets another process generate with no compile."""

import os
import re
import subprocess
import sys

from tests.llm.checkpoints import write_checkpoint

# Several commands to a process, since importing PyTorch takes most of the time.
SCRIPT = """
import sys
from braze.cli.commands import app
for command in sys.argv[1:]:
    app(command.split(), standalone_mode=False)
"""
GENERATE = "generate ./model Hello --max-tokens 4"


def braze(folder, cache, *commands):
    variables = {"BRAZE_CACHE_DIR": str(folder / cache), "BRAZE_DEBUG": "1", "BRAZE_DEVICE": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, *commands],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result


def test_an_imported_cache_needs_no_compile(tmp_path):
    write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    cold = braze(tmp_path, "first", GENERATE, "cache export warm.zip", "cache list")
    warm = braze(tmp_path, "second", "cache import warm.zip", GENERATE, "cache clear")

    compiled = re.findall(r"braze: compiled (\S+)", cold.stderr)
    assert compiled
    assert sorted(re.findall(r"^kernel .* (\S+)$", cold.stdout, re.MULTILINE)) == sorted(compiled)
    assert "braze: compiled" not in warm.stderr
    assert "braze: tuning" not in warm.stderr
    assert warm.stdout.strip()
    assert cold.stdout.startswith(warm.stdout)
    assert not list((tmp_path / "second").iterdir())
