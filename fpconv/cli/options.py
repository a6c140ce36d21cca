"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from fpconv.formats import BY_NAME
from fpconv.rounding import MODE_NAMES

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
