"""A generated program gives the same results as a kernel and as plain Python."""

import os

import pytest

from language.helpers import assert_as_python, run_cell
from language.programs import program

PROGRAMS = int(os.environ.get("CUTE_PY_PROGRAMS", "16"))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_generated_program(run, seed):
    text = program(seed)
    print(text)
    assert_as_python(run, run_cell(text, f"<program {seed}>")["main"])
