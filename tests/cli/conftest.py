from typing import NamedTuple

import pytest

from fusion.cli.main import main, parse_arguments


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, which has JAX loaded already."""

    def run(*arguments):
        try:
            status = main(parse_arguments(["fusion", *map(str, arguments)]))
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "model.hlo").write_text(text, encoding="utf-8")
        return tmp_path / "model.hlo"

    return save
