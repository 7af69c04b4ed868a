"""The command line. It parses, forwards to the API, and prints."""

import sys

from exportkit.cli.commands import app
from exportkit.cli.shell import prepare_streams, shorten_spinning

_HELP = {"-h", "--help"}


def main() -> None:
    prepare_streams()
    if sys.argv[1:2] != ["bench"] and not _HELP & set(sys.argv):  # `bench` times eager as its users run it
        shorten_spinning()
    app(prog_name="exportkit")
