"""Every example in the manual runs.

A page's `python` and `bash` blocks run in order, in one process, in an empty folder. Blocks marked `py` or `sh`
need a cluster, a bucket or the reader's own files, and are only shown.
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest
from scripts import run_script

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```(python|bash)\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text("utf-8"))
]


#: These train or download a network. The third tutorial is quick.
SLOW = ("land-cover.md", "tutorial.md")
COMMAND = re.compile(r"^tilewise (.*)$", re.MULTILINE)


def shell(code):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return f"__import__('subprocess').run(['bash', '-e', '-c', {f'PATH={shlex.quote(path)}; {code}'!r}], check=True)"


def in_one_process(code):
    """Lines that are one command of ours are called as a function, which saves starting Python for each."""
    for i, part in enumerate(COMMAND.split(code)):
        if i % 2:
            yield f"assert not __import__('tilewise.cli').cli.main({shlex.split(part)})"
        elif part.strip():
            yield shell(part)


def script_of(page, commands):
    steps = []
    for _, language, code in BLOCK.findall(page.read_text("utf-8")):
        steps += [textwrap.dedent(code)] if language == "python" else commands(textwrap.dedent(code))
    return "\n".join(steps)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in SLOW], ids=lambda page: page.name
)
def test_page(page, tmp_path):
    run_script(script_of(page, in_one_process), cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_in_a_new_python_and_a_shell(page, tmp_path):
    (tmp_path / "page.py").write_text(script_of(page, lambda code: [shell(code)]), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]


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
    assert run_script(script.read_text("utf-8"), cwd=tmp_path).strip()


if __name__ == "__main__":
    nbformat.write(tutorial_as_notebook(), ROOT / "docs/tutorial.ipynb")
