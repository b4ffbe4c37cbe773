"""`pytest --cute-sim` runs the tests' kernels in the simulator. Without that option the plugin does nothing."""

from __future__ import annotations

import warnings
from collections.abc import Generator
from types import TracebackType

import pytest

from . import adapters
from .errors import SimulationError
from .options import add_options, session_from
from .session import Session, is_users
from .summary import error_text, warning_lines

_SESSION = pytest.StashKey[Session]()


class SimulationWarning(UserWarning):
    """A kernel breaks one of the rules that only warn."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("cute-sim")
    group.addoption("--cute-sim", action="store_true", help="run GPU kernels in the simulator, and check them")
    add_options(group.addoption, "cute-sim-")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py can import a framework."""
    if early_config.known_args_namespace.cute_sim:
        session = early_config.stash[_SESSION] = session_from(early_config.known_args_namespace, "cute_sim_")
        adapters.install(session)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cute_sim_ignore(*what): silence these rules or lines under --cute-sim")
    if config.option.cute_sim and _SESSION not in config.stash:  # as in a worker of pytest-xdist
        config.stash[_SESSION] = session_from(config.option, "cute_sim_")
        adapters.install(config.stash[_SESSION])


def _until_launch(error: Exception) -> TracebackType | None:
    """Its traceback as far as the user's last frame: the simulator's own say nothing about the kernel."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for entry in [each for each in entries if is_users(each.tb_frame)][-1:]:
        entry.tb_next = None
    return error.__traceback__


def _take_failures(session: Session, node: pytest.Item | pytest.Collector, raised: object = None) -> str:
    """Passes on the warnings met since the last call, and returns all that fails `node` but for what was `raised`."""
    findings = session.findings
    errors = [error_text(each) for each in findings.at_level("error") if each.error is not raised]
    errors += [each for each in session.failures() if each != str(raised)]
    lines = warning_lines(findings.at_level("warning"))
    session.forget()
    start = node.location[1] if isinstance(node, pytest.Item) else None
    for line in lines:
        warnings.warn_explicit(line, SimulationWarning, str(node.path), (start or 0) + 1)
    return "\n\n".join(errors)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """A module may launch kernels as it is imported."""
    report = yield
    session = collector.config.stash.get(_SESSION, None)
    if session and (failures := _take_failures(session, collector)) and not report.failed:
        report.outcome, report.longrepr = "failed", failures
    return report


@pytest.hookimpl(wrapper=True)
def _checked(item: pytest.Item) -> Generator[None, None, None]:
    """An error fails its test by being raised. If it is caught, or only listed, the test fails at its end."""
    if _SESSION not in item.config.stash:
        return (yield)
    session, raised = item.config.stash[_SESSION], None
    everywhere = session.findings.ignore
    session.findings.ignore += tuple(what for marker in item.iter_markers("cute_sim_ignore") for what in marker.args)
    try:
        return (yield)
    except (SimulationError, adapters.AdapterError) as error:
        raised = error
        raise error.with_traceback(_until_launch(error)) from None
    finally:
        session.findings.ignore = everywhere
        if failures := _take_failures(session, item, raised):
            pytest.fail(failures, pytrace=False)


pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _checked
