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

import nbformat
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


def test_the_notebook_is_the_tutorial():
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", 4)
    nbformat.validate(notebook)
    assert notebook == tutorial_as_notebook(), "run: python tests/test_docs.py"


def tutorial_as_notebook():
    """Code draws its own pictures there, and links lead nowhere."""
    text = re.sub(
        r"^!\[.*\n|.*tutorial\.ipynb.*\n",
        "",
        (ROOT / "docs/tutorial.md").read_text("utf-8"),
        flags=re.MULTILINE,
    )
    parts = re.split(
        r"^```python\n(.*?)^```\n",
        re.sub(r"\[([^]]+)\]\(\w+\.md\)", r"\1", text),
        flags=re.MULTILINE | re.DOTALL,
    )
    kinds = nbformat.v4.new_markdown_cell, nbformat.v4.new_code_cell
    cells = [kinds[i % 2](part.strip(), id=f"cell{i}") for i, part in enumerate(parts) if part.strip()]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example(script, tmp_path):
    assert run(script, tmp_path).strip()


if __name__ == "__main__":
    nbformat.write(tutorial_as_notebook(), ROOT / "docs/tutorial.ipynb")
