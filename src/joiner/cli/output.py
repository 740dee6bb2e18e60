"""Results go to standard output in the format asked for; all else goes to standard error."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, TypeAlias

import msgspec
import yaml
from cyclopts import Parameter
from rich.console import Console, RenderableType

from joiner.model.errors import Notice
from joiner.model.wording import printable
from joiner.report.markdown import as_markdown

Format: TypeAlias = Annotated[
    Literal["table", "json", "yaml"],
    Parameter(name=["--output", "-o"], help="How to print the result."),
]
FormatWithMarkdown: TypeAlias = Annotated[
    Literal["table", "json", "yaml", "markdown"],
    Parameter(name=["--output", "-o"], help="How to print the result."),
]

_UNLIMITED_COLUMNS = 10_000


def console(*, stderr: bool = False) -> Console:
    """A console on which users' text stays text. Piped output is 100 columns wide."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 100
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def emit(
    output: str,
    data: Callable[[], object],
    table: Callable[[], RenderableType],
    notices: Sequence[Notice] = (),
    *,
    wrap: bool = True,
) -> None:
    """Print a result. Only the form that is asked for is built. Markdown is made from the table,
    and ends with `notices`. Without `wrap`, each row stays one line, however long."""
    if output == "json":
        print(msgspec.json.format(msgspec.json.encode(data()), indent=2).decode())
    elif output == "yaml":
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        yaml.dump(msgspec.to_builtins(data()), sys.stdout, Dumper=dumper, sort_keys=False)
    elif output == "markdown":
        print(as_markdown(table(), notices))
    else:
        screen = console()
        if not wrap:
            screen.width = _UNLIMITED_COLUMNS
        screen.print(table())


def announce(notices: Iterable[Notice]) -> None:
    for notice in notices:
        print(printable(str(notice)), file=sys.stderr)
