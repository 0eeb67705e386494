"""The list of commands, and how their errors reach the user."""

from typing import Any

import click

from probing.errors import DimprobeError
from service.cli import cache, demo, jobs, local, servers, study, tagger
from service.terminal import remark

_USERS_ERROR = 2
_SYSTEM_ERROR = 1
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order in which a newcomer needs them."""
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. The commands are: {', '.join(self.commands)}.")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            parameters = error.ctx.command.get_params(error.ctx) if error.ctx else []
            options = [option.opts[-1] for option in parameters if isinstance(option, click.Option)]
            remark(f"Error: {error.format_message()} The options are: {', '.join(options)}.")
            ctx.exit(_USERS_ERROR)
        except DimprobeError as error:
            remark(f"Error: {error}")
            ctx.exit(_USERS_ERROR)
        except BrokenPipeError:
            raise  # click ends quietly, as after `| head`.
        except OSError as error:
            remark(f"Error: {error}")
            ctx.exit(_SYSTEM_ERROR)
        except KeyboardInterrupt:
            remark("Interrupted.")
            ctx.exit(_INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[
        *(demo.demo, local.inspect, local.run, study.study, jobs.compare, tagger.tagger),
        *(servers.serve, servers.api, servers.worker, servers.migrate),
        *(jobs.submit, jobs.status, jobs.results, jobs.cancel, jobs.retry),
        cache.cache,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="dimprobe", prog_name="dimprobe")
def main() -> None:
    """Find the dimensions of a language model that encode Tense, Case or Gender."""
