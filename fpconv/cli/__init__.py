"""The `fpconv` command. Each subcommand is a module here that parses, calls and renders."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import NoReturn

import click

from fpconv import __version__
from fpconv.core.errors import Error, did_you_mean, first_line
from fpconv.report.text import printable

COMMANDS = ("cast", "check", "stats", "diff", "inspect", "formats")
_WINDOWS = os.name == "nt"


class _LazyGroup(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = import_module(f"fpconv.cli.{cmd_name}").command
            return command
        if not ctx.resilient_parsing:
            ctx.fail(f"no command {cmd_name!r}{did_you_mean(cmd_name, COMMANDS)}")
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, args = super().resolve_command(ctx, args)
        return name, command, _expand_sources(command, args) if command and _WINDOWS else args


def _expand_sources(command: click.Command, args: list[str]) -> list[str]:
    """Expand wildcards for Windows. click would also expand the pattern of `--drop "*.json"`."""
    from glob import glob

    options = (param for param in command.params if isinstance(param, click.Option))
    take_values = {flag for option in options if not option.is_flag for flag in option.opts}
    expanded = []
    for before, arg in zip(["", *args], map(os.path.expanduser, args), strict=False):
        is_source = before not in take_values and not arg.startswith("-")
        expanded += (is_source and sorted(glob(arg, recursive=True))) or [arg]  # noqa: PTH207
    return expanded


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fpconv")
def cli() -> None:
    """Convert checkpoints, arrays and ONNX models between float formats, and see what it cost.

    \b
    Examples:
      fpconv cast model.safetensors --to bf16
      fpconv check my-model/ --to fp16
      fpconv stats model.safetensors
      fpconv inspect 3.14 --format bfloat16
    """


class _Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwinds and cleans up just as Ctrl-C does."""


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise _Terminated(number)


def main() -> NoReturn:
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        # What nohup or a parent has told us to ignore stays ignored.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _terminate)
    if sys.stdout is None:  # it was closed; the report has nowhere to go, but the job is still done
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if sys.stderr is None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    # We run threads of our own, and starting a pool for BLAS slows NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Little of what we make is garbage, and searching it would take a tenth of a cast's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        sys.exit(cli.main(prog_name="fpconv", standalone_mode=False, windows_expand_args=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "fpconv"
        message = " ".join(error.format_message().split()).rstrip(".")
        _fail(f"{message}; see `{command} --help`", error.exit_code, error)
    except Error as error:
        _fail(str(error), error.exit_code, error)
    except OSError as error:
        _fail(f"{error.filename or 'output'}: {first_line(error)}", 1, error)
    except MemoryError as error:
        _fail("out of memory; safetensors in and out needs almost none", 1, error)
    except click.Abort as abort:
        cause = abort.__cause__ or abort
        number = cause.args[0] if isinstance(cause, _Terminated) else signal.SIGINT
        _fail("interrupted", 128 + number, cause)


def _fail(message: str, exit_code: int, error: BaseException) -> NoReturn:
    line = "; ".join([message, *getattr(error, "__notes__", ())])
    with suppress(OSError):  # the terminal may be gone
        print(f"fpconv: {printable(line)}", file=sys.stderr)
    sys.exit(exit_code)
