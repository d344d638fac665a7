"""HLO for the tests of reading and reporting."""

from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "hlo_fixtures"

REDUCERS = """
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
"""

# The rarer corners of the syntax, in one module that XLA also reads.
CORNERS = r"""HloModule corners, is_scheduled=false

FileNames
1 "mod\303\250le.py"

FunctionNames
1 "step"

FileLocations
1 {file_name_id=1 function_name_id=1 line=7 end_line=7 column=1 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %c = f32[] add(f32[] %a, f32[] %b)
}

more {
  s = (s32[], /*index=1*/f32[4,8]{1,0}) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  three = s32[] constant(3)
  ROOT less = pred[] compare(i, three), direction=LT
}

step {
  s = (s32[], f32[4,8]{1,0}) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  v = f32[4,8]{1,0} get-tuple-element(s), index=1
  one = s32[] constant(1)
  next = s32[] add(i, one)
  ROOT t = (s32[], f32[4,8]{1,0}) tuple(next, v)
} // step

ENTRY %main {
  table = f32[2,2]{0,1} constant({ {1, -inf}, {nan, 2.5e-3} })
  x = f32[4,8]{1,0} parameter(0), sharding={devices=[2,4]<=[4,2]T(1,0)}
  zero = f32[] constant(0)
  total = f32[4]{0} reduce(x, zero), dimensions={1}, to_apply=%sum, metadata={op_name="a \"}\" b" stack_frame_id=1}
  spread = f32[4,8]{1,0} broadcast(total), dimensions={0}
  share = f32[4,8]{1,0} divide(x, spread), control-predecessors={table}
  image = f32[1,5,5,2]{3,2,1,0} parameter(1)
  filter = f32[3,3,2,2]{3,2,1,0} parameter(2)
  conv = f32[1,5,5,2]{3,2,1,0} convolution(image, filter), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f
  ragged = f32[<=8]{0:T(128)} parameter(3)
  start = s32[] constant(0)
  state = (s32[], f32[4,8]{1,0}) tuple(start, share)
  loop = (s32[], f32[4,8]{1,0}) while(state), condition=more, body=step
  ROOT out = f32[4] custom-call(loop, conv), custom_call_target="f{", backend_config={"k":["//", "/*"]}
}
"""


def module(*lines: str, before: str = REDUCERS) -> str:
    """An entry computation of these lines. With the default reducer, the first is line 11."""
    return f"HloModule test\n\n{before}\nENTRY main {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def diamond(*between: str, metadata: str = "") -> str:
    """`x / sum(x)`, where `between` leads from `total` to `stat`."""
    return module(
        "x = f32[4,8] parameter(0)",
        "zero = f32[] constant(0)",
        f"total = f32[4] reduce(x, zero), dimensions={{1}}, to_apply=sum, metadata={{{metadata}}}",
        *(between or ["stat = f32[4] abs(total)"]),
        "spread = f32[4,8] broadcast(stat), dimensions={0}",
        "ROOT share = f32[4,8] divide(x, spread)",
    )


def layers(*widths: int) -> str:
    """One independent diamond for each width."""
    lines = ["zero = f32[] constant(0)"]
    for n, width in enumerate(widths):
        lines += [
            f"x.{n} = f32[4,{width}] parameter({n})",
            f"total.{n} = f32[4] reduce(x.{n}, zero), dimensions={{1}}, to_apply=sum",
            f"spread.{n} = f32[4,{width}] broadcast(total.{n}), dimensions={{0}}",
            f"share.{n} = f32[4,{width}] divide(x.{n}, spread.{n})",
        ]
    return module(*lines, f"ROOT all = tuple({', '.join(f'share.{n}' for n in range(len(widths)))})")


ALL_REDUCE = "stat = f32[4] all-reduce(total), replica_groups={}, to_apply=sum"
# A file name that a page, a terminal, rich or Python would act on if it were not kept as text.
HOSTILE = "</script><img src=x onerror=alert(1)>[bold]\x1b[2J'\"\nimport os/../é.py"
HOSTILE_METADATA = 'source_file="' + "".join(f"\\{byte:03o}" for byte in HOSTILE.encode()) + '" source_line=3'
