"""The limit as users write it."""

import math
import re
from numbers import Real

from fusion.hlo.errors import FusionError

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
_SIZE = re.compile(r"\s*(\d[\d_]{0,30}(?:\.\d{0,30})?(?:e\d{1,2})?)\s*([a-z]*)\s*", re.ASCII)


def parse_limit(limit: object) -> int | None:
    """A number of bytes, or a text such as `1GiB` or `500 MB`. None sets no limit."""
    if limit is None:
        return None
    count = math.nan
    if isinstance(limit, str):
        if (match := _SIZE.fullmatch(limit.lower())) and match[2] in _UNITS:
            count = float(match[1].replace("_", "")) * _UNITS[match[2]]
    elif isinstance(limit, Real) and not isinstance(limit, bool):
        count = float(limit)
    if not 1 <= count < math.inf:
        raise FusionError(
            f"max_intermediate_bytes must be a positive size, such as 1073741824 or '1GiB', not {limit!r}"
        )
    return int(count)
