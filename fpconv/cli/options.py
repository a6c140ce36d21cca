"""The flags of the commands, made from the declarations in `fpconv.options`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import click

from fpconv.core.formats import BY_NAME
from fpconv.core.rounding import MODE_NAMES
from fpconv.core.schemes import ALL_SCHEMES
from fpconv.core.stats import EVENTS
from fpconv.options import BACKENDS, ENGINES, Group, Option, Use, options_of

PATH = click.Path(readable=False)  # for completion only: our own errors say more

Command = TypeVar("Command", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

_TYPES = {"N": int, "X": float, "FILE": PATH}  # by metavar
_CHOICES: dict[str, Iterable[str]] = {  # by keyword or metavar
    "FMT": BY_NAME,
    "EVENT": EVENTS,
    "MODE": MODE_NAMES,
    "backend": BACKENDS,
    "engine": ENGINES,
}


class Flag(click.Option):
    """An option that `GroupedCommand` lists under a heading."""

    def __init__(self, *args: Any, group: Group = Group.COMMON, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.group = group


class GroupedCommand(click.Command):
    """A command whose help lists its flags by purpose."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                rows[option.group if isinstance(option, Flag) else "Other"].append(row)
        for title in (*Group, "Other"):
            with formatter.section(title):
                formatter.write_dl(rows[title], col_max=22)


def completing(names: Iterable[str]) -> Completer:
    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        return [name for name in names if name.startswith(typed.lower())]

    return complete


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Join several option decorators into one."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def flags_of(use: Use, **choices: Iterable[str]) -> Callable[[Command], Command]:
    """Give a command each flag that is declared for it. `choices` fill help and completion."""
    declared = (each for each in options_of(use).values() if each.help)
    return together(*(_flag(each, use, _CHOICES | choices) for each in declared))


def _flag(
    declared: Option, use: Use, choices: dict[str, Iterable[str]]
) -> Callable[[Command], Command]:
    flag, settings = declared.flag, dict[str, Any]()
    texts = declared.help if isinstance(declared.help, Mapping) else {use: declared.help or ""}
    text = next(words for uses, words in texts.items() if use in uses)
    if declared.metavar:
        settings = {"metavar": declared.metavar, "multiple": declared.default == ()}
        settings["type"] = _TYPES.get(declared.metavar)
        if names := choices.get(declared.keyword) or choices.get(declared.metavar):
            settings["shell_complete"] = completing(names)
            text = text.format(choices=", ".join(names))
    elif declared.default is False:
        settings = {"is_flag": True}
    else:
        flag += f"/--no-{flag[2:]}"
    settings |= {"cls": Flag, "group": declared.group, "default": declared.default, "help": text}
    return click.option(flag, declared.keyword, **settings)


def format_option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(*names, metavar="FMT", shell_complete=completing(BY_NAME), **settings)


def target_option(**settings: Any) -> Callable[[Command], Command]:
    names = completing((*BY_NAME, *ALL_SCHEMES))
    return click.option("--to", cls=Flag, metavar="FMT", shell_complete=names, **settings)


def rounding_options(*modes: str) -> Callable[[Command], Command]:
    """The rounding flags of `cast`, for a command that has only these modes."""
    declared = options_of(Use.CAST)
    mode = declared["mode"]._replace(help=f"One of {', '.join(modes)}. The first is the default.")
    names: dict[str, Iterable[str]] = {"MODE": [n for n in MODE_NAMES if MODE_NAMES[n] in modes]}
    flags = (mode, declared["saturate"], declared["flush_subnormals"])
    return together(*(_flag(each, Use.CAST, names) for each in flags))


def _report_switch(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, cls=Flag, group=Group.REPORT, is_flag=True, help=help)


json_option = _report_switch("--json", "as_json", help="Print the result as JSON.")
report_options = together(
    json_option,
    _report_switch("--quiet", "-q", help="Print only warnings, errors and failed gates."),
    _report_switch("--verbose", "-v", help="List everything, and not only the worst."),
)
