"""Long steps announce themselves here. The CLI shows them; in the API they are log records."""

import logging

log = logging.getLogger("exportkit")


def step(message: str) -> None:
    log.info(message)
