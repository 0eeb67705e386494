"""The list of commands, how each is loaded, and how their errors reach the user."""

import gc
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from probing import __version__
from probing.errors import REPLACED, DimprobeError
from service.terminal import remark
from tasks.job import is_disk_full

_USERS_ERROR = 2
_SYSTEM_ERROR = 1
_INTERRUPTED = 130
# A field's name in a message: a word before a colon, or one with an underscore, outside quotes and paths.
_FIELD = re.compile(r"(?:^|(?<=\. ))\w+(?=: )|(?<![^ ])[a-z]+_[a-z_]+(?=[.,]?(?: |$))")

# Each command's module and summary. Listing them imports none, which keeps `--help` quick.
_SECTIONS = {
    "Without the service": {
        "inspect": ("experiments", "Show what a dataset offers to probe."),
        "run": ("experiments", "Find the neurons that encode a dataset's labels."),
        "ablate": ("experiments", "Find the neurons that the model relies on, and ablate them."),
        "apply": ("experiments", "Predict the values of new words with a stored probe."),
        "cards": ("experiments", "Show what a probe's dimensions do, or any neuron by name."),
        "study": ("experiments", "Probe many datasets with many models."),
        "compare": ("remote", "Test whether one probe beats another."),
        "steer": ("experiments", "Steer a model by the neurons with most effect, beside controls."),
        "patch": ("experiments", "Test on minimal pairs whether a model uses its dimensions."),
        "monitor": ("experiments", "Flag long texts by a probe's neurons, at a set false-positive rate."),
        "transfer": ("experiments", "Score a stored probe on other labelled data."),
        "answer": ("experiments", "Label questions by whether a model answers them rightly."),
        "tagger": ("experiments", "Train, score and apply a morphological tagger."),
        "cache": ("servers", "List or prune the cached vectors and downloads."),
    },
    "Running the service": {
        "demo": ("demo", "Start it, probe a generated corpus through it, and stop."),
        "serve": ("servers", "Run the API, MLflow and a worker until Ctrl-C."),
        "api": ("servers", "Run the API alone."),
        "worker": ("servers", "Run one worker alone."),
        "secrets": ("servers", "Print the API's token and MLflow's login."),
        "migrate": ("servers", "Bring the job table up to this version."),
        "backup": ("servers", "Write the jobs, uploads and MLflow runs into one file."),
        "restore": ("servers", "Unpack a backup into a new home folder."),
    },
    "Jobs": {
        "submit": ("remote", "Queue a probe through the API."),
        "status": ("remote", "Show where a job stands, or list the jobs."),
        "results": ("remote", "Print a finished job's results."),
        "cancel": ("remote", "Stop a queued or running job."),
        "retry": ("remote", "Queue again what failed or was cancelled."),
        "rerun": ("remote", "Repeat a job, and say what has changed since."),
        "delete": ("remote", "Delete jobs and uploads, by id or by age."),
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, (module, _) in section.items()}


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pause the garbage collector during imports. It would find nothing to free, and take a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        # Freezing and unfreezing moves every object to the oldest generation without a search.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


def _in_option_names(message: str, command: click.Command) -> str:
    """A request's fields as this command spells them: `min_types` becomes `--min-types`."""
    commands = command.commands.values() if isinstance(command, click.Group) else [command]
    spellings = {
        each.name: each.opts[0] if isinstance(each, click.Option) else each.human_readable_name
        for one in commands
        for each in one.params
    }
    return _FIELD.sub(lambda field: spellings.get(field[0], field[0]), message)


def _refuse_repeats(command: click.Command, ctx: click.Context, args: list[str]) -> None:
    """Refuse an option that takes one value and is given twice. click would keep the last."""
    while isinstance(command, click.Group) and args and (inner := command.get_command(ctx, args[0])):
        command, args = inner, args[1:]
    try:
        _, _, in_order = command.make_parser(click.Context(command)).parse_args(list(args))
    except click.UsageError:
        return  # The command reports it, with its own usage.
    for option in in_order:
        if (
            isinstance(option, click.Option)
            and not (option.multiple or option.is_flag)
            and in_order.count(option) > 1
        ):
            ctx.fail(
                f"{option.opts[0]} takes one value, and is given {in_order.count(option)} times. Give it once."
            )


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        with quick_imports():
            return getattr(import_module(f"service.cli.{_MODULES[cmd_name]}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name, summary) for name, (_, summary) in commands.items()])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. The commands are: {', '.join(_MODULES)}.")
        _refuse_repeats(self, ctx, args)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # Not every locale has every letter of a label.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except DimprobeError as error:
            command = self.get_command(ctx, ctx.invoked_subcommand or "")
            remark(f"Error: {_in_option_names(str(error), command) if command else error}")
            ctx.exit(_SYSTEM_ERROR if is_disk_full(error) else _USERS_ERROR)
        except click.NoSuchOption as error:
            if replacement := REPLACED.get(error.option_name.removeprefix("--").replace("-", "_")):
                dashes = "--" if replacement.isalpha() else ""
                ctx.fail(f"The option {error.option_name} was removed. Use {dashes}{replacement}.")
            raise
        except BrokenPipeError:
            raise  # click ends quietly, as after `| head`.
        except OSError as error:
            remark(f"Error: {error}")
            ctx.exit(_SYSTEM_ERROR)
        except KeyboardInterrupt:
            remark("Interrupted.")
            ctx.exit(_INTERRUPTED)
        except Exception as error:
            if not is_disk_full(error):
                raise
            remark("Error: The disk is full. Free some space, as with `dimprobe cache prune`.")
            ctx.exit(_SYSTEM_ERROR)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="dimprobe")
def main() -> None:
    """Find the neurons of a language model that encode a label, see what they do, and steer with them."""
