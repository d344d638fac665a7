"""Damaged modules get an error with a place, or go through every stage. The long run is `--random-cases 10000`."""

import random
import re
import signal
from contextlib import contextmanager

import fusion
from tests.hlo.samples import CORNERS, FIXTURES

_NAMES = ("softmax", "masked_softmax", "layer_norm", "cross_entropy_grad", "softmax_in_loop", "layouts", "wrong_axis")
_NAMES += ("causal_attention", "grouped_convolution")
_ORIGINALS = [CORNERS, *((FIXTURES / f"{name}.hlo").read_text(encoding="utf-8") for name in _NAMES)]
_ORIGINALS += [str(fusion.rewrite(fusion.parse(_ORIGINALS[1]))).replace("kCustom", "kLoop")]
_TOKEN = re.compile(r"[A-Za-z_][\w.\-]*|\d+|\S")
_JUNK = [*'(){}[],=%"\\#<>?:-\n\0é', "/*", "//", "ROOT ", "ENTRY ", "<=", "...", "9" * 5000, "(" * 300, "\ud800"]
_NUMBERS = ["0", "1", "2", "3", "-1", "65536", "4294967296", "9" * 18]
_WORDS = [
    *("pred", "s8", "u64", "f16", "f64", "c64", "f8e5m2", "s4", "token"),
    *("tuple", "bitcast", "copy", "fusion", "call", "while", "reduce-window", "gather", "scatter", "iota", "pad"),
]
_HANG_SECONDS = 30  # of CPU time, where a case takes milliseconds


def mutate(text, generator):
    tokens, lines = list(_TOKEN.finditer(text)), text.split("\n")
    if not tokens:
        return text
    token, at, row = generator.choice(tokens), generator.randrange(len(text)), generator.randrange(len(lines))
    # A token of the same kind often leaves the syntax whole, and so reaches the later stages.
    alike = _NUMBERS if token[0].isdigit() else [t[0] for t in tokens if t[0][0].isalpha()] + _WORDS * 5
    match generator.randrange(10):
        case 0:
            return text[:at]
        case 1:
            return text[:at] + generator.choice(_JUNK) + text[at:]
        case 2:
            return text[:at] + text[at + generator.choice([1, 1, 5, 50]) :]
        case 3:
            lines.insert(generator.randrange(len(lines)), generator.choice([lines[row], lines.pop(row)]))
            return "\n".join(lines)
        case 4:
            return text[: token.start()] + generator.choice(_JUNK) + text[token.end() :]
        case 5 | 6:
            return text[: token.start()] + generator.choice(alike) + text[token.end() :]
    return re.sub(rf"(?<![\w.\-]){re.escape(token[0])}(?![\w.\-])", generator.choice(alike), text)


@contextmanager
def no_hang():
    def interrupt(*_):
        raise TimeoutError("this case hangs")

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def is_accepted(text):
    try:
        parsed = fusion.parse(text)
    except fusion.HloError as error:
        assert 1 <= error.line <= text.count("\n") + 1 and error.column >= 1
        assert str(error).isprintable() and error.excerpt.endswith("^")
        return False
    assert str(fusion.parse(str(parsed))) == str(parsed)
    report = fusion.explain(parsed, convolutions=True)
    assert str(report) and report.to_html()
    fusion.parse(str(fusion.rewrite(parsed, convolutions=True)))
    return True


def test_damaged_modules(request):
    cases, accepted = request.config.getoption("--random-cases") or 400, 0
    for seed in range(cases):
        generator = random.Random(seed)
        text = generator.choice(_ORIGINALS)
        for _ in range(generator.choice([1, 1, 1, 2, 4])):
            text = mutate(text, generator)
        try:
            with no_hang():
                accepted += is_accepted(text)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text!a}")
            raise
    assert cases < 100 or 0.02 * cases < accepted < 0.5 * cases  # both outcomes are exercised
