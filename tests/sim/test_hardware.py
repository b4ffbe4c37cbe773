"""The same PTX on a Hopper and in the simulator. The tolerances here are those of docs/simulator.md."""

import ml_dtypes
import numpy as np
import pytest
from sim import collective_cases, tma_cases
from sim.scalar_cases import FAMILIES, FLOAT_DTYPES, scalar_kernel

import ctm_py as ctm

on_hopper = pytest.mark.skipif(ctm.gpu_target() != "sm_90a", reason="no Hopper")
CASES = collective_cases.CASES | tma_cases.CASES
APPROXIMATION_BITS = {"f16": 9, "bf16": 6, "f32": 20, "f64": 19}


def floats(words, name):
    """A row for each word, with a column for each half of a packed type."""
    dtype = np.dtype(FLOAT_DTYPES[name.removesuffix("x2")])
    with np.errstate(invalid="ignore"):
        return words.view(dtype).reshape(len(words), -1)[:, : 1 + name.endswith("x2")].astype(np.float64)


def approximately_equal(opcode, name, operands, ours, theirs):
    a, b, ours, theirs = (floats(each, name)[:, 0] for each in (*operands[:2], ours, theirs))
    tolerance, tiny = 2.0 ** -APPROXIMATION_BITS[name], float(ml_dtypes.finfo(FLOAT_DTYPES[name]).smallest_normal)
    operation = opcode.partition(".")[0]
    absolute = {"sin": 2.0**-14, "cos": 2.0**-14, "lg2": 2.0**-21}.get(operation, tiny)
    relative = max(tolerance, 2.0**-10) if operation == "tanh" else tolerance
    unspecified = (np.abs(a) > 100 * np.pi) & (operation in ("sin", "cos"))
    unspecified |= (np.abs(b) > 2.0**126) & opcode.startswith("div.approx")
    with np.errstate(all="ignore"):
        return unspecified | np.isclose(ours, theirs, relative, absolute, equal_nan=True)


def agreement(form, operands, ours, theirs):
    opcode, result = form[:2]
    same, operation = ours == theirs, opcode.partition(".")[0]
    if "approx" in opcode or "full" in opcode:
        return same | approximately_equal(opcode, result, operands, ours, theirs)
    if operation in ("div", "rem") and result[0] in "us":
        return same | (operands[1] == 0)
    name = "f32" if result == "tf32" else result
    if name.removesuffix("x2") in FLOAT_DTYPES and (name == "f64" or operation in ("cvt", "neg", "abs", "copysign")):
        ours, theirs = floats(ours, name), floats(theirs, name)
        return (np.isnan(ours) & np.isnan(theirs) | (ours.view(np.uint64) == theirs.view(np.uint64))).all(axis=1)
    return same


def disagreements(forms, operands, simulated, measured):
    lines = []
    for form, inputs, ours, theirs in zip(forms, operands, simulated, measured, strict=True):
        wrong = np.flatnonzero(~agreement(form, inputs, ours, theirs))
        for at in wrong[:: len(wrong) // 3 + 1]:
            given = ", ".join(f"{each:x}" for each in inputs[: len(form) - 2, at])
            lines.append(f"{form[0]}({given}) is {theirs[at]:x}, not {ours[at]:x} ({len(wrong)} differ)")
    return lines


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("family", FAMILIES)
def test_scalar_instructions_agree(family):
    kernel = scalar_kernel(FAMILIES[family])
    if lines := disagreements(FAMILIES[family], *kernel.simulate(), kernel.on_gpu()[1]):
        pytest.fail("\n".join(lines), pytrace=False)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", CASES)
def test_collective_instructions_agree_bit_for_bit(name):
    kernel = CASES[name]()
    for simulated, measured in zip(kernel.simulate(check="ragged" not in name), kernel.on_gpu(), strict=True):
        np.testing.assert_array_equal(simulated.view(f"u{simulated.itemsize}"), measured.view(f"u{measured.itemsize}"))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_comparison_sees_a_wrong_bit_in_every_instruction(family):
    forms = FAMILIES[family]
    operands, results = scalar_kernel(forms).simulate()
    assert not disagreements(forms, operands, results, results)
    for form, inputs, ours in zip(forms, operands, results, strict=True):
        bit = {"f16": 12, "bf16": 12, "f32": 25, "f64": 55}[form[1]] if family == "approximations" else 0
        assert not agreement(form, inputs, ours, ours ^ np.uint64(1 << bit)).all(), form


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_for_the_gpu_is_sound_and_does_not_depend_on_the_schedule(name):
    kernel = CASES[name]()
    first, second = (kernel.simulate(check="ragged" not in name, seed=seed) for seed in (0, 1))
    assert [array.tobytes() for array in first] == [array.tobytes() for array in second]
