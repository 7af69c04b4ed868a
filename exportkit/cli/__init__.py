"""The command line. It parses, forwards to the API, and prints."""

from exportkit.cli.commands import app
from exportkit.cli.shell import prepare_streams


def main() -> None:
    prepare_streams()
    app(prog_name="exportkit")
