"""Running the examples on a page of the manual."""

import re
import subprocess
import sys


def blocks(text, language="python"):
    return re.findall(rf"^```{language}\b[^\n]*\n(.*?)^```", text, re.M | re.S)


def run_in_order(python_blocks, folder):
    """Run some blocks as one program, in a process of its own."""
    program = folder / "page.py"
    program.write_text("\n".join(python_blocks), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, program], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
