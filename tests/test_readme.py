"""The README's program runs."""

import re
import sys

from tests.commands import ROOT, run


def test_the_readmes_program_runs():
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    output = run(sys.executable, "-c", program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert output.splitlines()[-1] == "(512, 64)"
