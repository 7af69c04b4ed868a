"""`pytest --parity PATH` adds one test for each scenario. Without the option, this module imports only pytest."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from typing import Any

import pytest

_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"metavar": "MODEL", "help": "the eager model; by default, the one exported"},
    "adapter": {"metavar": "PATH", "help": "a PEFT adapter on that model"},
    "revision": {"metavar": "R", "help": "a branch, tag or commit of a Hub model"},
    "skip": {"metavar": "NAME", "action": "append", "default": [], "help": "a scenario to leave out"},
    "prompts": {"metavar": "FILE", "help": "your own text"},
    "thorough": {"action": "store_true", "help": "also reach far lengths with real prefills"},
    "max-kl": {"metavar": "X", "type": float, "help": "fail above this KL"},
    "tolerance": {"metavar": "X", "type": float, "help": "your own bound on each scenario's error"},
    "provider": {"metavar": "NAME", "action": "append", "help": "an onnxruntime execution provider to run it on"},
    "variant": {"metavar": "NAME", "help": "which of the folder's graphs; by default, the first"},
    "trust-remote-code": {"action": "store_true", "help": "run the model's own code"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("exportkit")
    group.addoption("--parity", action="append", default=[], metavar="PATH", help="an export or ONNX graph to check")
    for name, settings in _OPTIONS.items():
        group.addoption(f"--parity-{name}", **settings)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    values = {flag: config.getoption(flag) for flag in ("--parity-max-kl", "--parity-tolerance")}
    if gates := [f"{flag} {value:g}" for flag, value in values.items() if value is not None]:
        terminalreporter.write_line(f"Parity gates set by the user: {' '.join(gates)}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(collector, pytest.Session):
        for path in collector.config.getoption("parity"):
            report.result.append(Graph.from_parent(collector, name=path, nodeid=f"parity[{path}]"))
    return report


class Graph(pytest.Collector):
    """The model decides which scenarios exist, so the check runs once, here, and each test reports its part."""

    def collect(self) -> Iterator[Outcome]:
        from exportkit import ExportkitError, check

        options = {name.replace("-", "_"): self.config.getoption(f"--parity-{name}") for name in _OPTIONS}
        try:
            report = check(self.name, **options)
        except ExportkitError as error:
            raise self.CollectError(re.sub(f"--({'|'.join(_OPTIONS)})", r"--parity-\1", str(error))) from error
        for each in report.scenarios:
            detail = f"{each.explanation}\nReplay: {each.replay}" if each.replay else each.explanation
            yield Outcome.from_parent(self, name=each.name, status=each.status, detail=detail)
        if report.gates or (not report.passed and not report.failures):
            name = f"verdict[{report.gate_flags}]" if report.gates else "verdict"
            status = "passed" if report.passed else "failed"
            yield Outcome.from_parent(self, name=name, status=status, detail=report.verdict)


class Outcome(pytest.Item):
    def __init__(self, *, status: str, detail: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._status, self._detail = status, detail

    def runtest(self) -> None:
        if self._status == "not run":
            pytest.skip(self._detail)
        if self._status == "failed":
            pytest.fail(self._detail, pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.nodeid
