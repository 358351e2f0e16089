"""The `coal-d2` command."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from coal_d2 import __version__
from coal_d2.cli import (
    calibrate,
    compare,
    data,
    evaluate,
    export,
    label,
    measure,
    predict,
    serve,
    simulate,
    stream,
    train,
)
from coal_d2.cli.error_handling import handle_cli_errors
from coal_d2.utils.imports import import_custom_modules

_CustomImports = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="A module name or .py file to import before a model is built; repeatable."),
]


def _add_custom_imports_option(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with a `--custom-imports` option, whose modules are imported before the command runs."""

    @functools.wraps(command)
    def run_command(*, custom_imports: list[str] | None = None, **arguments: Any) -> None:
        import_custom_modules(custom_imports or [])
        command(**arguments)

    # Typer derives the options from the signature and the annotations.
    signature = inspect.signature(command)
    option = inspect.Parameter(
        "custom_imports", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_CustomImports
    )
    run_command.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])  # type: ignore[attr-defined]
    run_command.__annotations__ = command.__annotations__ | {option.name: option.annotation}
    return run_command


app = typer.Typer(
    help="Segment and measure coal and gangue on conveyor belts.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # Rich tracebacks can print local variables, including a camera's password.
)
app.command("label")(_add_custom_imports_option(label.label))
app.command("train")(_add_custom_imports_option(train.train))
app.command("evaluate")(_add_custom_imports_option(evaluate.evaluate))
app.command("predict")(_add_custom_imports_option(predict.predict))
app.command("export")(_add_custom_imports_option(export.export))
app.command("measure")(_add_custom_imports_option(measure.measure))
app.command("stream")(_add_custom_imports_option(stream.stream))
app.command("serve")(_add_custom_imports_option(serve.serve))
app.command("calibrate")(calibrate.calibrate)
app.command("simulate")(simulate.simulate)
app.command("compare")(_add_custom_imports_option(compare.compare))
app.add_typer(data.app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"coal-d2 {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    pass


def main() -> None:
    with handle_cli_errors():
        app(prog_name="coal-d2")
