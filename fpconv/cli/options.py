"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from fpconv.core.formats import BY_NAME
from fpconv.core.rounding import MODE_NAMES
from fpconv.core.schemes import SCHEMES
from fpconv.kernels.stats import EVENTS

PATH = click.Path(readable=False)  # for completion only: our own errors say more

Command = TypeVar("Command", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def completing(*names: str) -> Completer:
    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
        return [CompletionItem(name) for name in names if name.startswith(typed.lower())]

    return complete


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several option decorators as one."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def format_option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(*names, metavar="FMT", shell_complete=completing(*BY_NAME), **settings)


def target_option(**settings: Any) -> Callable[[Command], Command]:
    return click.option(
        "--to", metavar="FMT", shell_complete=completing(*BY_NAME, *SCHEMES), **settings
    )


def rounding_options(*modes: str) -> Callable[[Command], Command]:
    return together(
        click.option(
            "--rounding",
            metavar="MODE",
            default="nearest-even",
            shell_complete=completing(*(n for n, mode in MODE_NAMES.items() if mode in modes)),
            help=f"One of {', '.join(modes)}. The first is the default.",
        ),
        click.option(
            "--saturate/--no-saturate",
            default=None,
            help="Overflow gives the largest finite value. On for formats with no infinity.",
        ),
        click.option("--flush-subnormals", is_flag=True, help="Turn subnormal results into zeros."),
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

report_options = together(
    json_option,
    click.option(
        "--quiet", "-q", is_flag=True, help="Print only warnings, errors and failed gates."
    ),
    click.option("--verbose", "-v", is_flag=True, help="List every tensor."),
)
source_options = together(
    format_option(
        "--from", "from_", help="The format of raw bytes, or of a NumPy file that cannot say."
    ),
    click.option("--key", metavar="PATH", help="The subtree of a nested PyTorch file to use."),
)
speed_options = together(
    click.option(
        "--backend",
        metavar="NAME",
        default="auto",
        shell_complete=completing("auto", "numpy", "numba"),
        help="auto (the default), numpy or numba. The results are the same.",
    ),
    click.option("--threads", type=int, metavar="N", help="Default: one for each core, up to 8."),
)
html_option = click.option(
    "--html", type=PATH, metavar="FILE", help="Also write the report as a self-contained page."
)


drop_option = click.option(
    "--drop",
    metavar="GLOB",
    multiple=True,
    help="Leave out the tensors, subtrees or files that match.",
)


def gates_option(name: str, description: str) -> Callable[[Command], Command]:
    return click.option(
        name, metavar="EVENT", multiple=True, shell_complete=completing(*EVENTS), help=description
    )
