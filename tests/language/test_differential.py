"""A generated program gives the same results as a kernel and as plain Python."""

import os

import pytest

import ctm_py as ctm
from language.helpers import assert_as_python, run_cell
from language.programs import deep_program, program, program_with_generators, risky_program

PROGRAMS = int(os.environ.get("CUTE_PY_PROGRAMS", "16"))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_generated_program(run, seed):
    text = program(seed)
    print(text)
    assert_as_python(run, run_cell(text, f"<program {seed}>")["main"])


@pytest.mark.parametrize("seed", range(PROGRAMS // 2))
def test_generated_program_with_generators(run_llvm, seed):
    text = program_with_generators(seed)
    print(text)
    try:
        assert_as_python(run_llvm, run_cell(text, f"<generators {seed}>")["main"])
    except ctm.KernelError as refusal:  # the one refused use that these programs can hold
        assert "cannot leave a generator that has yielded inside a `with`" in str(refusal)
        assert "with box" in text


@pytest.mark.parametrize("seed", range(PROGRAMS // 2))
def test_generated_program_with_deep_loops(run_llvm, seed):
    text = deep_program(seed)
    print(text)
    assert_as_python(run_llvm, run_cell(text, f"<deep {seed}>")["main"])


@pytest.mark.parametrize("seed", range(3 * PROGRAMS))
def test_risky_program_is_right_or_refused_at_a_line(run, seed):
    text = risky_program(seed)
    print(text)
    try:
        assert_as_python(run, run_cell(text, f"<risky {seed}>")["main"])
    except ctm.KernelError as refusal:
        assert refusal.source.file == f"<risky {seed}>"
        assert refusal.remedy
