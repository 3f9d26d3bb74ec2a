import re

import pytest

from nlpdl.cli import main


def test_demo_on_a_file_that_is_one_long_line(tmp_path, capsys):
    file = tmp_path / "rhyme.txt"
    file.write_text("The cat sat on the mat. The dog lay by the door. " * 400)
    assert not main(["demo", str(file)])
    printed = capsys.readouterr().out
    assert "MB/s" in printed and "xxmaj the cat sat" in printed
    assert float(re.search(r"Validation perplexity: (\S+)", printed)[1]) < 3
    assert "the" in printed.partition("Generated:")[2]


@pytest.mark.parametrize("text", ["Too short.", ""])
def test_demo_says_when_there_is_too_little_text(tmp_path, capsys, text):
    file = tmp_path / "note.txt"
    file.write_text(text)
    assert main(["demo", str(file)]) == 1
    assert re.search("too few|no texts", capsys.readouterr().err)
