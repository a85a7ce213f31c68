"""Records, guards, batches and compiles a tensor function. Knows nothing of Pyro.

torch's private interfaces are used only here, and only by modules that are imported on first
use, so a torch that has moved them costs speed and nothing else.

To read it, follow `tape`, `recorder`, `schedule`, `plan` and `step`; then `reach` and `guards`.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from pyro_devguide.capture.ir.tape import Uncapturable

__all__ = ["Uncapturable", "batched"]


def batched(
    function: Callable[..., Sequence[Tensor]], *examples: Tensor
) -> Callable[..., tuple[Tensor, ...]]:
    """Record ``function(*examples)``; return plain torch code with its like operators batched.

    The result can be differentiated and vmapped. It draws fresh noise at each call and reads
    other tensors live, but has no guards and skips validation. Raises `Uncapturable` where it
    would not be the same function. Recorded under ``no_grad``, it has no gradients.
    """
    try:
        from pyro_devguide.capture.function import record
    except Exception as error:
        raise Uncapturable(f"this version of torch cannot be recorded: {error}") from error
    return record(function, examples)
