"""What every command shares: the log on stderr, `--json` on stdout, signals, and errors as exit codes."""

from __future__ import annotations

import atexit
import contextlib
import gc
import json
import logging
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn, TypeVar

import click

from pipeline import log
from pipeline.errors import EnginesmithError, from_os_error

Command = TypeVar("Command", bound=Callable[..., Any])

_NO_REPORT: dict[str, Any] = {
    "ok": False,
    "bundle": None,
    "backend": None,
    "verification": None,
    "error": None,
    "steps": [],
}


class _Interrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


class _Terminal(logging.Handler):
    #: A progress bar that lines are written above.
    bar: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        line = f"warning: {record.getMessage()}" if record.levelno == logging.WARNING else record.getMessage()
        with contextlib.suppress(OSError):  # A closed pipe is no reason to stop a build.
            if self.bar is None:
                click.echo(line, err=True)
            else:
                self.bar.write(line, file=sys.stderr)


_terminal = _Terminal()


def reports(command: Command) -> Command:
    """The options of every command that reports."""
    command = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, also on failure.")(command)
    return click.option(
        "--log-level",
        type=click.Choice(list(log.LEVELS), case_sensitive=False),
        expose_value=False,
        callback=lambda _context, _parameter, level: log.override_level(level),
        help="For enginesmith and every library. Outranks ENGINESMITH_LOG_LEVEL.",
    )(command)


def show(as_json: bool, data: Any, lines: Callable[[], Sequence[str]]) -> None:
    click.echo(json.dumps(data, indent=2) if as_json else "\n".join(lines()))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Any], None] | None]:
    """On a terminal, a line that counts the finished steps and the time. Elsewhere the log's lines are enough."""
    if not sys.stderr.isatty() or log.LEVELS[log.get_level()] > logging.INFO:
        yield None
        return
    import threading

    from tqdm import tqdm

    done = threading.Event()
    with tqdm(file=sys.stderr, leave=False, bar_format="{n} steps done in {elapsed}{postfix}") as bar:

        def tick() -> None:
            while not done.wait(1):
                bar.refresh()

        def observe(step: Any) -> None:
            bar.set_postfix_str(f"last: {step.stage} {step.component or ''}", refresh=False)
            bar.update()

        _terminal.bar = bar
        threading.Thread(target=tick, daemon=True).start()
        try:
            yield observe
        finally:
            done.set()
            _terminal.bar = None


def run(command: click.Command, name: str) -> NoReturn:
    # Searching the imported modules for garbage, as they load and at exit, is a tenth of a run with nothing to do.
    gc.set_threshold(200_000, 50, 100)
    atexit.register(gc.freeze)
    log.logger.addHandler(_terminal)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with command.make_context(name, sys.argv[1:]) as context:
            command.invoke(context)
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.ClickException as error:
        error.show()
        _fail(error.format_message(), error.exit_code, told=True)
    except KeyboardInterrupt as interrupt:
        message = "interrupted. Finished steps are kept; the same command resumes."
        _fail(message, 128 + getattr(interrupt, "number", signal.SIGINT), getattr(interrupt, "report", None))
    except (EnginesmithError, OSError) as error:
        failure = from_os_error(error) if isinstance(error, OSError) else error
        _fail(str(failure), failure.exit_code, failure.report)
    sys.exit(0)


def _interrupt(number: int, _: FrameType | None) -> None:
    # A second signal ends the process at once. Children die with it, and nothing is left half published.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_DFL)
    raise _Interrupt(number)


def _fail(message: str, status: int, report: Any = None, *, told: bool = False) -> NoReturn:
    with contextlib.suppress(OSError):
        if not told:
            click.echo(f"error: {message}", err=True)
        if "--json" in sys.argv:
            empty = _NO_REPORT if sys.argv[1] == "build" else {}
            data = report.to_json() if report and not report.ok else empty | {"ok": False, "error": message}
            click.echo(json.dumps(data, indent=2))
    sys.exit(status)
