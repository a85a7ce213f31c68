"""A call's arguments under the names that its model gives them."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any

from pyro_devguide._pyro import peel
from pyro_devguide.calls import Call, Program


def named_arguments(model: Program, call: Call) -> dict[str, Any]:
    """If the model has no signature, or is about to refuse the call, positions serve as names."""
    inner = peel(model)[1]
    with suppress(TypeError, ValueError):
        signature = inspect.signature(getattr(inner, "forward", inner))
        return dict(signature.bind_partial(*call[0], **call[1]).arguments)
    return {**{str(place): item for place, item in enumerate(call[0])}, **call[1]}
