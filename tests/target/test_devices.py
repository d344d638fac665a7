from importlib import metadata

import pytest

from fusion import FusionError, get_device
from fusion.target.devices import SUPPORTED


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("H100", "sm_90"),
        ("sm90", "sm_90"),
        ("sm_90a", "sm_90"),
        ("RTX 4090", "sm_89"),
        ("mi300x", "gfx942"),
        ("gfx90a", "gfx90a"),
    ],
)
def test_products_are_aliases(alias, name):
    assert get_device(alias) == get_device(name)
    assert get_device(alias).name == name


def test_an_unknown_name_gets_the_list():
    with pytest.raises(FusionError, match="unknown device 'sm_999'") as raised:
        get_device("sm_999")
    assert all(name in str(raised.value) for name in SUPPORTED)


def test_the_triton_version_is_the_installed_one_unless_given():
    assert metadata.version("triton").startswith("{}.{}".format(*get_device().triton_version))
    assert get_device(triton_version="3.10.1").triton_version == (3, 10)
    with pytest.raises(FusionError, match="not a Triton version"):
        get_device(triton_version="latest")
