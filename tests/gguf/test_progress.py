import sys
import time

import pytest

from nybble import progress as module
from nybble.progress import progress

LABEL = "Loading [bold]\x1b[2J"


def test_quick_work_shows_nothing(capsys):
    with progress(LABEL, 1) as advance:
        advance(1)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("terminal", [False, True])
def test_slow_work_shows_its_label_as_text_on_standard_error(capsys, monkeypatch, terminal):
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(module, "_console", module._console.__wrapped__)
    monkeypatch.setenv("TERM", "xterm")
    with progress(LABEL, 2) as advance:
        advance(1)
        time.sleep(0.2)
    output = capsys.readouterr()
    assert output.out == "" and r"Loading [bold]\x1b[2J" in output.err and ("50%" in output.err) == terminal
