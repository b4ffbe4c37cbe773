"""A session's findings, for people and for programs."""

from __future__ import annotations

from .findings import LENIENT_RULES, Finding
from .session import Session


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun == 'launch' else 's'}"


def warning_line(finding: Finding) -> str:
    error = finding.error
    return f"{error.places[0]}: in `{finding.kernel}`, {LENIENT_RULES[error.rule]} [{error.rule}]"


def warning_lines(findings: list[Finding]) -> list[str]:
    """One line for each rule that a kernel breaks, however often."""
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.kernel, finding.error.rule), finding)
    return [warning_line(finding) for finding in first.values()]


def error_text(finding: Finding) -> str:
    where = f", launched at {finding.launched_at}" if finding.launched_at else ""
    often = f", and in {_count(finding.launches - 1, 'launch')} more" if finding.launches > 1 else ""
    return f"{finding.error}\n  In `{finding.kernel}`{where}{often}. [{finding.error.rule}]"


def _notes(session: Session) -> list[str]:
    notes = [*session.notes, *(f"--ignore {entry} matched nothing" for entry in session.findings.unused_ignores())]
    return notes if session.launches else [*notes, "no kernel was launched, so nothing was checked"]


def as_text(session: Session, script_status: int) -> str:
    errors, ignored = session.findings.at_level("error"), session.findings.at_level("ignored")
    warnings = warning_lines(session.findings.at_level("warning"))
    counts = [_count(len(errors), "error"), _count(len(warnings), "warning")]
    counts += [f"{len(ignored)} ignored"] * bool(ignored)
    ran = f"{_count(session.launches.total(), 'launch')} of {_count(len(session.launches), 'kernel')}"
    failed = f" The script failed, with status {script_status}." if script_status and not errors else ""
    if session.failures():
        failed = " Not everything was checked."
    return "\n".join(
        [
            *(f"{error_text(finding)}\n" for finding in errors),
            *(f"warning: {line}" for line in warnings),
            *(f"cute-sim: {note}" for note in (*_notes(session), *session.failures())),
            f"cute-sim: {', '.join(counts)} in {ran}.{failed}",
        ]
    )


def as_json(session: Session, script_status: int) -> dict[str, object]:
    findings = [
        {
            "level": finding.level,
            "kind": finding.error.kind,
            "rule": finding.error.rule,
            "kernel": finding.kernel,
            "sources": [{"file": path, "line": line} for path, line in finding.error.sources],
            "message": finding.error.message,
            "launched_at": finding.launched_at,
            "launches": finding.launches,
        }
        for finding in session.findings.found.values()
    ]
    return {
        "findings": findings,
        "launches": dict(session.launches),
        "notes": _notes(session),
        "failures": session.failures(),
        "script_status": script_status,
    }
