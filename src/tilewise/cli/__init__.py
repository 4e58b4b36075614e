"""The `tilewise` command. Heavy imports wait until a command runs, so that `--help` is quick."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from cyclopts import CycloptsError

from tilewise.cli.commands import app

# The library's messages suggest keywords, which here are flags.
_FLAGS = "axes|device|edge|executor|gaps|if_exists|layout|memory|method|periodic|precision|scratch|variable"
_KEYWORD = re.compile(rf"""\b({_FLAGS})=(["'])(.+?)\2""")
_AS_FLAGS = {
    "as size= to tw.tune, and that tuning to predict": "as --size",
    "scratch=False": "--scratch none",
    'like="finest"': "--stack-method linear",
    'tw.stack(files, "time")': "--stack DIM",
    "tw.mosaic(files)": "tilewise mosaic",
    "tw.windows(files, size)": "tilewise predict",
}


def main(arguments: Sequence[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, exit_on_error=False, print_error=False)
        except CycloptsError as error:
            _fail(f"{error} See tilewise --help.", error, 2)
        except KeyboardInterrupt as error:
            _fail("Interrupted.", error, 130)
        except Exception as error:
            if os.environ.get("TILEWISE_TRACEBACK"):
                raise
            _fail(_explained(error), error, 1)


def _explained(error: Exception) -> str:
    """An error from the user's own code keeps its type and its line."""
    if not any(note.startswith("Raised") for note in getattr(error, "__notes__", ())):
        return str(error) or type(error).__name__
    place, text = traceback.extract_tb(error.__traceback__)[-1], f"{type(error).__name__}: {error}"
    # The line is one of ours if we raised the error, or passed it on from a worker.
    if place.filename.startswith(os.path.dirname(os.path.dirname(__file__))):
        return str(error) if type(error) is ValueError else text
    return f"{text} ({place.filename}, line {place.lineno})"


def _say(kind: str, text: str) -> None:
    flags = _KEYWORD.sub(lambda found: f"--{found[1].replace('_', '-')} {found[3]}", text)
    for call, flag in _AS_FLAGS.items():
        flags = flags.replace(call, flag)
    print(f"tilewise: {kind}: {flags}", file=sys.stderr)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say("warning", str(message))


def _fail(text: str, error: BaseException, status: int) -> NoReturn:
    _say("error", "\n".join([text, *getattr(error, "__notes__", ())]))
    sys.exit(status)
