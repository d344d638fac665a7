"""The rewrite driver's promises to its patterns."""

import fusion
from fusion.hlo.ir import Instruction
from fusion.hlo.rewriting import Pattern, apply_patterns, substitute

TEXT = """
ENTRY main {
  x = f32[2,3] parameter(0)
  a = f32[2,3]{0,1} negate(x)
  b = f32[2,3] negate(a), sharding={replicated}
  c = f32[2,3] negate(b)
  ROOT y = f32[2,3] add(c, x), control-predecessors={c}
}
"""


def two_steps(opcode):
    def rule(copy, rewriter):
        first = rewriter.add("abs", copy.shape, *copy.operands)
        return rewriter.add(opcode, copy.shape.without_layout(), first)

    return rule


def declines_late(copy, rewriter):
    rewriter.add("cosine", copy.shape, *copy.operands)


def rewritten(*rules, accepts=None):
    patterns = [Pattern(f"rule {number}", {"negate"}, rule) for number, rule in enumerate(rules)]
    return apply_patterns(fusion.parse(TEXT).entry, patterns, accepts)


def opcodes(computation):
    return " ".join(instruction.opcode for instruction in computation.instructions)


def test_the_first_answer_wins_and_keeps_the_name_and_the_layout():
    computation, values, (applied,) = rewritten(two_steps("sine"), two_steps("tanh"))
    new = values[applied.original]
    assert (applied.pattern, new.opcode, new.name, str(new.shape)) == ("rule 0", "sine", "a", "f32[2,3]{0,1}")
    assert applied.added == computation.instructions[1:3]


def test_no_pattern_sees_an_instruction_with_a_placement_or_an_order():
    computation = rewritten(two_steps("sine")).computation
    assert opcodes(computation) == "parameter abs sine negate negate add"
    assert computation.root.control_predecessors == (computation.instructions[-2],)


def test_what_is_declined_or_refused_is_undone():
    result = rewritten(declines_late, two_steps("sine"), two_steps("tanh"), accepts=lambda each: each.opcode != "sine")
    assert opcodes(result.computation) == "parameter abs tanh negate negate add"


def test_the_input_stays_as_it_was():
    module = fusion.parse(TEXT)
    before = str(module)
    apply_patterns(module.entry, [Pattern("sine", {"negate"}, two_steps("sine"))])
    assert str(module) == before


def test_a_definition_may_read_a_later_value():
    entry = fusion.parse(
        "ENTRY main { x = f32[] parameter(0)  a = f32[] negate(x)  b = f32[] abs(x)  ROOT y = f32[] add(a, b) }"
    ).entry
    _, a, b, root = entry.instructions
    result = substitute(entry, {a: Instruction("a", a.shape, "sine", (b,))}, [root])
    assert opcodes(result) == "parameter abs sine add"
