"""The entry point. Each command is a module with ``add_arguments`` and ``run``."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from rolemaker import __version__
from rolemaker.errors import ConfigError, RoleMakerError

_COMMANDS = {
    "launch": "start, watch and restart a job on one node or many",
    "status": "show where each process of your running jobs is, and who waits for whom",
    "trace": "show where a traced job's time went, and draw its timeline",
    "bench": "time collectives beside raw mpi4py, the copy limit and Gloo",
    "explain": "show the roles that a layout, or this environment, gives",
    "doctor": "check MPI, shared memory and addresses, and say how to fix them",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in _COMMANDS:  # only its module is loaded, to start quickly
        name, *arguments = arguments
        command = importlib.import_module(f"rolemaker.cli.{name}")
        parser = argparse.ArgumentParser(
            f"rolemaker {name}", description=_COMMANDS[name], allow_abbrev=False
        )
        command.add_arguments(parser)
        if hasattr(command, "spelt_out"):  # it takes abbreviated options
            arguments = command.spelt_out(arguments, parser)
    else:  # parsing then prints the help, the version or an error, and exits
        parser = argparse.ArgumentParser("rolemaker", description="Roles and collectives on MPI.")
        parser.add_argument("--version", action="version", version=f"rolemaker {__version__}")
        choices = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, summary in _COMMANDS.items():
            choices.add_parser(name, help=summary)
    options = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))
    try:
        status: int = command.run(options)
        sys.stdout.flush()
    except RoleMakerError as error:
        print(f"rolemaker: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after "| head"; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
