"""Text with a long run of one character is read in one pass. A pattern that starts again at each takes many minutes."""

from cute_ir.types.runtime_text import plain_text
from cute_sim.parser import parse

RUN = 300_000


def test_a_register_with_many_digits_in_its_name():
    name = f"%r{'1' * RUN}x"
    body = f".reg .b32 {name}, %r<11>, %r0<2>; add.u32 {name}, %r10, %r00; add.u32 %r0, %r01, {name};"
    program = parse(f".version 8.0\n.target sm_90\n.entry k() {{ {body} }}", "k")
    first, second = (statement.operands for statement in program.statements[:2])
    assert first[0] == second[2] and program.register_counts[32] == 5


def test_text_full_of_the_character_that_opens_a_placeholder():
    run = "\ue000" * RUN
    assert plain_text(run) == run
    assert plain_text(run + "\ue000Int32(?)\ue0010\ue002") == run + "Int32(?)"
