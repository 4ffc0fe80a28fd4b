"""The previous release's manual runs today, less the blocks that the changelog names.

It reads that manual from git's history. Run it with `python noxfile.py -s released`.
"""

import re
import subprocess
from pathlib import Path

import pytest
from manual import blocks, run_in_order

ROOT = Path(__file__).parents[2]


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")


# The first section is about the changes since the release that heads the second.
_, CHANGES, PREVIOUS, *_ = (ROOT / "CHANGELOG.md").read_text("utf-8").split("\n## ")
(COMMIT,) = re.findall(r"commit (\w+)", PREVIOUS.splitlines()[0])
BROKEN = set(re.findall(r"block\s+(\d+)\s+of\s+`(\S+\.md)`", CHANGES))
PAGES = {
    path: found
    for path in git("ls-tree", "-r", "--name-only", COMMIT).splitlines()
    if re.fullmatch(r"docs/.*\.md|(packages/[^/]+/)?README\.md", path)
    if (found := blocks(git("show", f"{COMMIT}:{path}")))
}


@pytest.mark.parametrize("path", PAGES)
def test_page(path, tmp_path):
    numbered = enumerate(PAGES[path], 1)
    run_in_order(
        [text for n, text in numbered if (str(n), path) not in BROKEN], tmp_path
    )


def test_the_changelog_names_blocks_that_exist():
    assert all(int(number) <= len(PAGES[path]) for number, path in BROKEN)
