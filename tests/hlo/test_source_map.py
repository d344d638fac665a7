import pytest

import fusion
from tests.hlo.samples import CORNERS, module

LIBRARY = "/venv/lib/python3.12/site-packages/flax/linen/normalization.py"


def source_of(metadata, before=""):
    return fusion.parse(module(f"x = f32[] parameter(0), metadata={{{metadata}}}", before=before)).entry.root.source


def tables(outer_file, offset=1, parent_of_last=2):
    return f"""
FileNames
1 "{outer_file}"
2 "{LIBRARY}"

FileLocations
1 {{file_name_id=1 line=90}}
2 {{file_name_id=1 line=12}}
3 {{file_name_id=2 line=500}}

StackFrames
1 {{file_location_id=1 parent_frame_id={offset}}}
2 {{file_location_id=2 parent_frame_id={1 + offset}}}
3 {{file_location_id=3 parent_frame_id={parent_of_last + offset}}}
"""


def test_older_jax_names_the_line_in_the_metadata():
    assert source_of(r'op_name="source_line=1" source_file="C:\\my \"net\".py" source_line=12') == 'C:\\my "net".py:12'


def test_newer_jax_names_a_stack_frame_and_writes_other_scripts_in_octal():
    assert {i.source for i in fusion.parse(CORNERS).entry.instructions} == {None, "modèle.py:7"}


@pytest.mark.parametrize("offset", [0, 1])
def test_a_line_in_an_installed_library_gives_way_to_its_caller(offset):
    assert source_of("stack_frame_id=3", tables("model.py", offset)) == "model.py:12"


def test_the_library_line_stands_if_no_caller_is_the_users():
    assert source_of("stack_frame_id=3", tables("/site-packages/trainer.py")) == f"{LIBRARY}:500"
    assert source_of("stack_frame_id=3", tables("model.py", parent_of_last=3)) == f"{LIBRARY}:500"


@pytest.mark.parametrize("metadata", ["", 'op_name="x"', "stack_frame_id=9", 'source_file="-" source_line=4'])
def test_no_line_is_made_up(metadata):
    assert source_of(metadata, tables("model.py")) is None
