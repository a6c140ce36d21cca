"""Help that lists a command's flags by purpose."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click

from fpconv.cli.options import Command, together


def group(title: str, *options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """These options, under one heading."""

    def decorate(command: Command) -> Command:
        before = len(getattr(command, "__click_params__", ()))
        command = together(*options)(command)
        for option in vars(command)["__click_params__"][before:]:
            option.heading = title
        return command

    return decorate


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                groups[getattr(option, "heading", "Other")].append(row)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=22)
