"""The checksums that tell the shipped scripts from edited ones."""

import subprocess
import sys
from pathlib import Path

from support import ROOT

from gptkiln.common import project
from gptkiln.device import shipped


def test_the_checksums_are_those_of_the_scripts():
    edited = shipped.edited_scripts()
    assert not edited, (
        f"{' and '.join(edited)} changed. If that is your own experiment, nothing is wrong: ignore this test. "
        "If the change is meant for release, run `make checksums`, or users will get no CUDA graph by default."
    )


def test_line_endings_and_comments_are_no_edit_but_indentation_is():
    source = (ROOT / "model.py").read_bytes().replace(b"\r\n", b"\n")
    expected = shipped.checksum(source)
    assert shipped.checksum(source.replace(b"\n", b"\r\n")) == expected
    assert shipped.checksum(source.replace(b"\n\n", b" \n\n\n    # a note\n")) == expected
    assert shipped.checksum(source.replace(b"        return", b"    return", 1)) != expected


def test_rewriting_the_checksums_makes_an_edited_copy_the_shipped_one():
    def python(*arguments):
        return subprocess.run([sys.executable, "-B", *arguments], check=True, capture_output=True, text=True).stdout

    project.write_files(Path.cwd())
    with open("optim.py", "a") as file:
        file.write("MY_SETTING = 1\n")
    report = "from gptkiln.device import shipped; print(shipped.edited_scripts())"
    assert "optim.py" in python("-c", report)
    python("-m", "gptkiln.device.shipped")
    assert python("-c", report) == "[]\n"
