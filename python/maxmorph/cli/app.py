"""The command group, and the translation of exceptions to exit statuses."""

import importlib
import logging
import signal
import sys
import warnings
from collections.abc import Sequence

import click

import maxmorph as mm
from maxmorph.cli import process
from maxmorph.cli.terminal import USER_ERRORS, format_error, report_error

# Command name -> module in `commands`, which defines a command of the module's name.
COMMANDS = {
    "apply": "apply",
    "train": "train",
    "learn": "learn",
    "eval": "evaluate",
    "show": "show",
    "degrade": "degrade",
    "morph": "morph",
    "export": "export",
    "info": "info",
}


class _TranslatingCommand(click.Command):
    """A command that formats user errors while its context, with its options, is current."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Click exits without a message
            raise
        except USER_ERRORS as error:
            raise click.ClickException(format_error(error)) from error


class _LazyGroup(click.Group):
    """A group that imports a command's module when the command is requested."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"maxmorph.cli.commands.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, COMMANDS[cmd_name])
        return _TranslatingCommand(
            cmd_name, callback=command.callback, params=command.params, help=command.help
        )


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(mm.__version__, message="maxmorph %(version)s")
def _maxmorph() -> None:
    """Learn small nonlinear image filters from examples, and run them.

    \b
    Example:
      maxmorph degrade photo.jpg --degrade pepper:0.5 -o damaged.png
      maxmorph apply pepper damaged.png -o restored.png
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Parameters
    ----------
    arguments : sequence of str, optional
        The command line without the program name. By default it is `sys.argv[1:]`, and the command
        owns the process: SIGINT, SIGTERM and SIGHUP remove temporary files and terminate it.

    Returns
    -------
    int
        The exit status.
    """
    if arguments is not None:
        return _run_command(arguments)
    return process.run_with_signal_handling(lambda: _run_command(sys.argv[1:]))


def _run_command(arguments: Sequence[str]) -> int:
    _silence_codecs()
    try:
        status = _maxmorph(arguments or ["--help"], prog_name="maxmorph", standalone_mode=False)
    except click.ClickException as error:
        # Click lists the values of a missing choice on separate lines.
        is_missing = isinstance(error, click.MissingParameter)
        message = error.format_message()
        report_error(" ".join(message.split()) if is_missing else message)
        return error.exit_code
    except click.Abort:  # Click's form of KeyboardInterrupt
        return 128 + signal.SIGINT
    return int(status or 0)


def _silence_codecs() -> None:
    """Suppress the codecs' warnings, which name no file. Corrupt pixel data raises an error."""
    warnings.filterwarnings("ignore", module=r"PIL\.")
    for name in ("PIL", "imagecodecs", "tifffile"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
