import numpy as np
import pytest

from fusion.region.axes import COLUMN, OPEN, ROW, Digit, after_view, before_view, close, flatten, split
from tests.snippets import module

SOURCE = ((Digit(ROW, 6, 4),), (Digit(ROW, 4),), (Digit(COLUMN, 10),))


def coordinates(axis_map):
    """For each element, its row * 1000 + its column."""
    dims = [int(np.prod([digit.size for digit in digits])) for digits in axis_map]
    result = np.zeros(dims, int)
    for index, digits in zip(np.indices(dims), axis_map, strict=True):
        for digit in reversed(digits):
            result += index % digit.size * digit.stride * (1000 if digit.axis == ROW else 1)
            index = index // digit.size
    return result


@pytest.mark.parametrize(
    ("view", "by_numpy"),
    [
        ("f32[4,6,10] reshape(x)", lambda a: a.reshape(4, 6, 10)),
        ("f32[2,1,24,5] reshape(x)", lambda a: a.reshape(2, 1, 24, 5)),
        ("f32[10,6,4] transpose(x), dimensions={2,0,1}", lambda a: a.transpose(2, 0, 1)),
        ("f32[10,24]{0,1} bitcast(x)", lambda a: a.reshape(24, 10).T),
    ],
)
def test_a_view_moves_coordinates_as_numpy_moves_elements(view, by_numpy):
    instruction = module(f"x = f32[6,4,10] parameter(0)  ROOT y = {view}").entry.root
    moved = after_view(instruction, SOURCE)
    np.testing.assert_array_equal(coordinates(moved), by_numpy(coordinates(SOURCE)))
    assert before_view(instruction, moved) == SOURCE


def test_a_reshape_across_rows_and_columns_has_no_map():
    assert split(flatten([(Digit(ROW, 6),), (Digit(COLUMN, 4),)]), (4, 6)) is None


def test_open_digits_close_only_over_a_whole_row():
    opened = ((Digit(OPEN, 2),), (Digit(ROW, 3),), (Digit(OPEN, 5),))
    assert close(opened, 10) == ((Digit(COLUMN, 2, 5),), (Digit(ROW, 3),), (Digit(COLUMN, 5),))
    assert close(opened, 20) is None
