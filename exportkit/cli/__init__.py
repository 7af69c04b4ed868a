"""The command line. It parses, forwards to the API, and prints."""

import sys

from exportkit.cli.commands import app
from exportkit.cli.shell import prepare_streams, shorten_spinning, spare_imports
from exportkit.compat.importing import shorten_imports

_HELP = {"-h", "--help"}


def main() -> None:
    prepare_streams()
    shorten_imports()
    spare_imports()
    # `bench` times eager as its users run it, and `verify` runs no eager model. `generate` may need no torch.
    if sys.argv[1:2] not in (["bench"], ["verify"], ["generate"]) and not _HELP & set(sys.argv):
        shorten_spinning()
    app(prog_name="exportkit")
