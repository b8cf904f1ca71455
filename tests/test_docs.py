"""The manual agrees with the code."""

import asyncio
import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from kvhome.cli.main import build_app
from tests.reference import DOCS, pages

PAGES = [*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")]


async def test_the_generated_pages_are_current():
    for path, text in (await pages()).items():
        assert path.read_text() == text, "run `make reference`"


@pytest.mark.parametrize("command", [each.name for each in entry_points(group="kvhome.commands")])
def test_every_commands_help_has_an_example(command, capsys):
    build_app(command).help_print([command])
    assert re.search(rf"Example:.*kvhome {command}", capsys.readouterr().out, re.DOTALL)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"


async def test_the_grpc_example_runs(fleet):
    await fleet.add_engines(2)
    router = await fleet.router()
    command = [sys.executable, DOCS / "examples" / "conversation.py", str(router.grpc), "sim"]
    output = await asyncio.to_thread(subprocess.check_output, command, text=True)
    assert re.fullmatch(r"(\S+) \(new\): 0 of .*\n\1 \(home\): [1-9]\d+ of .*\n", output)
