"""Every example in the manual runs.

A page's `python` and `bash` blocks run in order, in one process, in an empty folder. Blocks marked `py` or `sh`
need a cluster, a bucket or the reader's own files, and are only shown.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```(python|bash)\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text("utf-8"))
]


def run(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    steps = [
        textwrap.dedent(code)
        if language == "python"
        else f"__import__('subprocess').run(['bash', '-e', '-c', {textwrap.dedent(code)!r}], check=True)\n"
        for _, language, code in BLOCK.findall(page.read_text("utf-8"))
    ]
    (tmp_path / "page.py").write_text("\n".join(steps), "utf-8")
    run("page.py", tmp_path)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example(script, tmp_path):
    assert run(script, tmp_path).strip()
