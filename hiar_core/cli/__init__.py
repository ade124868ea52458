"""The `hiar` command. Each subcommand's module imports torch only once it runs."""

import io
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

import tyro

COMMANDS = {
    "generate": "Make a video from a prompt.",
    "drift": "Measure drift and motion in videos.",
    "bench": "Time this machine on seeded full-size weights.",
    "inspect": "Say what a model file is.",
    "convert": "Write a checkpoint as compact safetensors.",
}
USER_ERRORS = (ValueError, OSError, MemoryError, FloatingPointError)


def run_command(command: Callable[[], object]) -> int:
    """The exit status of `command`. Notices go to stderr, and a user's mistake is one message."""
    # On Windows, a file's code page lacks most scripts.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__name__.partition(".")[0]).setLevel(logging.INFO)
    # A polite kill is treated as Ctrl-C, so that a video is closed properly.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command()
    except USER_ERRORS as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Cancelled.", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name not in COMMANDS:
        lines = (f"  {command:<10}{summary}" for command, summary in COMMANDS.items())
        usage = "\n".join(["usage: hiar COMMAND [--help]", "", *lines])
        asked = name in ("-h", "--help")
        print(
            usage if asked else f"error: no command {name!r}\n{usage}",
            file=sys.stdout if asked else sys.stderr,
        )
        return 0 if asked else 2
    command = import_module(f".{name}", __name__).main
    return run_command(lambda: tyro.cli(command, args=arguments, prog=f"hiar {name}"))
