"""The command line: it parses a command's options, runs it, and turns errors into exit codes."""

import sys
from collections.abc import Sequence

import tyro

from omni_tf import api
from omni_tf.cli.help import COMMANDS, TYRO_CONFIG, print_help
from omni_tf.runtime.messages import UserError, escape_surrogates
from omni_tf.runtime.startup import enable_onednn


def main(args: Sequence[str] | None = None, command: str | None = None) -> None:
    """Run `command`, or the one that `args` start with."""
    enable_onednn()
    arguments = [*filter(None, [command]), *(sys.argv[1:] if args is None else args)]
    try:
        if {"-h", "--help"} & {*arguments} and arguments[0] in COMMANDS:
            print_help(arguments[0], None if command else f"omni-tf {arguments[0]}")
        if command:
            options = tyro.cli(COMMANDS[command], args=args, config=TYRO_CONFIG)
        else:
            options = tyro.extras.subcommand_cli_from_dict(
                COMMANDS, prog="omni-tf", args=args, config=TYRO_CONFIG
            )
        api.execute_command(options)
    except (UserError, OSError) as error:
        print(escape_surrogates(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        print(f"\nInterrupted. {interrupt} Repeat the command to resume.".replace("  ", " "))
        sys.exit(getattr(interrupt, "exit_code", 130))
