"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from medsearch_jax.cli.commands import COMMANDS
from medsearch_jax.cli.extensions import load_extensions
from medsearch_jax.cli.flags import parse_flags

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "third_party" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_matches(pattern, page):
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def parametrize_pages(pattern):
    cases = [pytest.param(page, find_matches(pattern, page), id=str(page.relative_to(ROOT))) for page in PAGES]
    return pytest.mark.parametrize(("page", "matches"), [case for case in cases if case.values[1]])


@parametrize_pages(r"^```python\n(.*?)^```")
def test_the_python_examples_run(page, matches, segmentation_run, tiny_masks, tmp_path, monkeypatch):
    shutil.copytree(segmentation_run, tmp_path / "runs" / "demo")
    shutil.copy(min(tiny_masks.parent.rglob("*.png")), tmp_path / "scan.png")
    shutil.copytree(tiny_masks.parent, tmp_path / "scans")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__.split(".")[0]}
    for block in matches:
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 2


@parametrize_pages(r"^ *medsearch ([a-z]+ --[^\n]*)")
def test_the_commands_have_the_flags_shown(page, matches):
    for line in matches:
        name, *words = shlex.split(line, comments=True)
        if "--flagfile" not in line and "my_module" not in line:  # tests/cli/test_extensions.py has such a module.
            assert parse_flags(name, [*COMMANDS[name].flags, *load_extensions(name, words)], words)


@parametrize_pages(r"\]\(([^):#]*)#?([\w-]*)\)")
def test_links_lead_to_a_file_and_a_heading(page, matches):
    for path, anchor in matches:
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = find_matches(r"^#+ ([^\n]*)", target)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
