"""The estimates from machine code: small listings, and compiled kernels beside what is known of them."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks import measure
from benchmarks.estimate import h100, memory
from benchmarks.estimate.__main__ import estimated, main
from benchmarks.estimate.sass import MachineCode, parse
from benchmarks.estimate.walk import CannotFollow, Walker
from benchmarks.suites import SUITES
from benchmarks.workloads import Workload

LOAD, USE = "LDG.E.128 R{}, desc[UR4][R2.64+{:#x}]", "FADD R20, R20, R{}"


def walked(*lines, thread=0):
    """A branch's target is 16 times the position of its line."""
    code = MachineCode(parse("".join(f"/*{16 * at:04x}*/ {line} ;\n" for at, line in enumerate(lines))))
    return code, Walker(code, 64).walk({"SR_CTAID.X": 5, "R2": 2**32 - 16, "R3": 1}, thread)


def trips(*prologue, thread=0):
    """Of a loop that counts to R0."""
    start = 16 * (len(prologue) + 1)
    loop = ("VIADD R1, R1, 0x1", "ISETP.GE.AND P0, PT, R1, R0, PT", f"@!P0 BRA {start:#x}", "EXIT")
    return walked(*prologue, "MOV R1, RZ", *loop, thread=thread)[1].positions.count(start // 16)


@pytest.mark.parametrize(
    ("prologue", "expected"),
    [
        (["S2R R0, SR_CTAID.X", "LEA R0, R0, 0x3, 0x2"], 23),
        (["S2R R0, SR_CTAID.X", "IADD3 R0, -R0, 0x9, RZ"], 4),
        (["MOV R0, -0x40", "SHF.R.S32.HI R0, RZ, 0x3, R0", "IABS R0, R0"], 8),
        (["IADD3 R4, P1, R2, 0x20, RZ", "IADD3.X R0, RZ, R3, RZ, P1, !PT"], 2),
        (["IMAD.WIDE.U32 R4, R2, 0x3, R2", "MOV R0, R5"], 4),
        (["S2R R0, SR_CTAID.X", "LOP3.LUT R0, R0, 0x6, RZ, 0xfc, !PT"], 7),
        (["HFMA2.MMA R0, -RZ, RZ, 0, 1.78813934326171875e-07"], 3),
        (["ISETP.EQ.AND P3, PT, R3, 0x1, PT", "P2R R0, PR, RZ, 0x8"], 8),
        (["S2R R0, SR_TID.X", "SHFL.BFLY PT, R0, R0, 0x4, 0x1f"], 4),
    ],
)
def test_a_loop_makes_its_real_number_of_trips(prologue, expected):
    assert trips(*prologue) == expected


def test_a_bound_may_come_from_another_warp():
    last_of_warp = ("S2R R0, SR_TID.X", "REDUX.MAX.S32 UR4, R0", "MOV R4, UR4", "LOP3.LUT R5, R0, 0x20, RZ, 0xc0, !PT")
    assert trips(*last_of_warp, "STS [R5+0x400], R4", "BAR.SYNC 0x0", "LDS R0, [0x420]") == 63


def test_a_bound_without_a_rule_is_refused_and_not_guessed():
    with pytest.raises(CannotFollow, match="a branch depends on BREV"):
        trips("BREV R0, R3")


@pytest.mark.parametrize(
    "rest",
    [
        ("@P0 BRA 0x50", "MUFU.EX2 R4, R4", "FMUL R4, R4, R4", "EXIT"),
        ("@P0 BRA 0x40", "EXIT", "MUFU.EX2 R4, R4", "BRA 0x30"),
        ("@P0 CALL.REL.NOINC 0x40", "EXIT", "MUFU.EX2 R4, R4", "RET.REL.NODEC R2 0x0"),
    ],
    ids=["skipped", "out of line", "called"],
)
def test_a_fallback_is_not_counted(rest):
    code, path = walked(LOAD.format(4, 0), "FSETP.NEU.AND P0, PT, R7, -INF, PT", *rest)
    assert [code.instructions[at].name for at in path.positions][3:] == ["EXIT"]


def test_a_block_of_attention_that_a_mask_might_skip_is_counted():
    block = (LOAD.format(4, 0), "ISETP.EQ.AND P1, PT, R4, RZ, PT", "@P1 BRA 0x50", "HMMA.16816.F32 R8, R4, R6, R8")
    _, path = walked(
        "MOV R1, RZ", *block, "VIADD R1, R1, 0x1", "ISETP.LT.AND P0, PT, R1, 0x3, PT", "@P0 BRA 0x10", "EXIT"
    )
    assert path.positions.count(4) == 3


COPY = "LDGSTS.E.BYPASS.128 [R9], desc[UR4][R2.64]"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ((LOAD.format(4, 0), LOAD.format(8, 16), USE.format(5), USE.format(8)), 32),
        ((LOAD.format(4, 0), USE.format(5), LOAD.format(8, 16), USE.format(8)), 16),
        ((LOAD.format(4, 0), "@!PT " + LOAD.format(8, 16), USE.format(4)), 16),
        ((COPY, "LDGDEPBAR", "DEPBAR.LE SB0, 0x2") * 9, 48),
        ((COPY, "LDGDEPBAR", "DEPBAR.LE SB0, 0x0") * 9, 16),
    ],
)
def test_loads_are_in_flight_until_they_are_waited_for(lines, expected):
    assert memory.bytes_in_flight(*walked(*lines, "EXIT")) == expected


def test_a_second_read_is_found_with_what_moved_in_between():
    lines = (LOAD.format(4, 0), LOAD.format(8, 16), "STG.E desc[UR4][R2.64+0x40], R4", LOAD.format(4, 0), "EXIT")
    assert list(memory.rereads(*walked(*lines))) == [(2**33 - 16, 16, 36)]


@pytest.mark.parametrize(
    ("warps", "registers", "shared_bytes", "programs"),
    [(4, 32, 0, 16), (4, 65, 0, 7), (1, 16, 0, 32), (4, 32, 76 * 1024, 2)],
)
def test_occupancy(warps, registers, shared_bytes, programs):
    assert h100.programs_per_processor(warps, registers, shared_bytes) == programs


@pytest.mark.offline_gpu
def test_the_counted_matrix_work_is_that_of_the_simulator():
    from tests.ptxsim import Counts, simulate

    workload = SUITES["attention"][0]._replace(arguments=(jax.ShapeDtypeStruct((1, 512, 1, 64), jnp.bfloat16),) * 3)
    jitted, counts = measure.jitted_for_h100(workload)["fusion.jit"], Counts()
    simulate(jitted, *measure.random_arguments(workload), counts=counts)
    ((kernel, found),) = estimated(workload, "fusion.jit")
    (profile,) = (each.profile for each in found if each.profile.launch == kernel.launches[0])
    products = [(profile.code.instructions[at].product, count) for at, count in profile.issued.items()]
    per_warp = sum(2 * dims[0] * dims[1] * dims[2] * count for dims, count in products if dims)
    assert per_warp * profile.launch.grid[0] * profile.launch.threads / 32 == counts.matrix_flops


@pytest.mark.offline_gpu
@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (jnp.negative, "memory"),
        (lambda x: jnp.exp(jnp.exp(jnp.exp(jnp.tanh(jnp.tanh(x))))), "issue"),
        (lambda x: x @ x, "matrix"),
    ],
)
def test_each_bound_can_limit_a_kernel_of_xla(function, limit):
    ((_, (estimate,)),) = estimated(
        Workload("", function, (jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16),)), "jax.jit"
    )
    assert estimate.limit == limit and not estimate.notes
    name, expected = ("matrix", 2 * 8192**3 / 946e12) if limit == "matrix" else ("memory", 4 * 8192**2 / 3e12)
    assert estimate.bounds[name] == pytest.approx(expected, rel=1e-3)


@pytest.mark.offline_gpu
def test_the_command_gives_both_sides_of_one_workload(capsys):
    main(["--only", "rms norm", "--loops", "--sass"])
    out = capsys.readouterr().out
    assert out.count("###") == 2 and "| rms norm | 179.0 | 179.0 | 1.00x | memory |" in out
    assert all(words in out for words in ("| jax.jit |", "| fusion.jit |", "| outside loops |", "EXIT"))
