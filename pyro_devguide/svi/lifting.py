"""Records a run again, with stand-ins for the Python values that should be inputs of its graph.

Only a run that is known to be undone may be given stand-ins, which it might keep. Each such run
must reproduce the plain one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pyro_devguide.capture import Uncapturable, agreement
from pyro_devguide.capture.ir.passes import upstream
from pyro_devguide.capture.ir.tape import Read, Window
from pyro_devguide.capture.record.following import Following
from pyro_devguide.capture.record.recorder import READS_A_VARYING_VALUE
from pyro_devguide.capture.record.recording import Recording
from pyro_devguide.svi.observing import Observation
from pyro_devguide.svi.state import Carried
from pyro_devguide.svi.variables import Variables, VaryingPlace

_TRACED_READS = 16  # To their inputs. Each takes a sweep of the tape.


def lifted(
    first: Observation, variables: list[VaryingPlace], forks: bool, may_fork: bool, moving: bool
) -> Observation:
    """The same run, with as many as can be followed of ``variables`` and of what it read.

    ``moving`` says that the arguments' tensors differ from call to call.
    """
    seen = plain = _carrying(first)
    call, reads = first.setup.call, _changing_reads(plain.recording, forks, moving)
    while variables or (reads and seen is plain):
        given = Variables(variables, call, first.recording.loss.device)
        followed = _agreeing(plain, variables=given, following=Following(reads))
        if followed is None and reads:  # Those stand-ins are the likeliest to be refused.
            followed = _agreeing(plain, variables=given, following=Following())
        if followed is None:
            integers = {i for i, t in given.numbers.items() if not t.is_floating_point()}
            pinned = integers or set(given.numbers or range(len(variables)))
        elif not (pinned := _read_back(followed.recording, given.numbers.items())):
            seen = followed
        if not pinned:
            break
        variables = [each for i, each in enumerate(variables) if i not in pinned]
    for window, read in seen.recording.tape.reads.items():
        if window.value.varies and not (read.is_flag or (may_fork and read.is_integer)):
            cause = "a shape depends on a mask that changes" if read.is_mask else None
            raise Uncapturable(f"{cause or READS_A_VARYING_VALUE} ({read.line})")
    return seen


def _carrying(plain: Observation) -> Observation:
    """The same run, with what it takes over from the step before as arguments."""
    if not ((assigned := plain.assignments) and assigned.carried):
        return plain
    device = plain.recording.loss.device
    carried = Carried(assigned.carried, assigned.shared, assigned.moving, device)
    seen = _agreeing(plain, carried=carried, following=Following() if assigned.moving else None)
    if seen is None or _read_back(seen.recording, carried.numbers.items()):
        raise Uncapturable(f"each step changes {carried.slots[0].name}")
    return seen


def _changing_reads(recording: Recording, forks: bool, moving: bool) -> list[Read]:
    """Those that may come out otherwise, and that a stand-in could avoid."""
    tape, given = recording.tape, set(map(id, recording.arguments))

    def changes(window: Window) -> bool:
        sources = upstream(tape, [window]).inputs.values() if moving else ()
        return any(id(source.tensor) in given for source in sources)

    reads = {w: read for w, read in tape.reads.items() if read.followable and not read.is_flag}
    is_few = len(reads) <= _TRACED_READS
    return [read for w, read in reads.items() if forks or w.value.varies or (is_few and changes(w))]


def _agreeing(plain: Observation, **stand_ins: Any) -> Observation | None:
    if (seen := plain.again(**stand_ins)) is None:
        return None
    found, expected = [seen.recording.loss], [plain.recording.loss.detach()]
    if seen.setup.following and seen.setup.following.masks:  # A selection may lose them.
        ours, theirs = _gradients(seen.recording), _gradients(plain.recording)
        found += (ours.get(leaf, torch.zeros_like(leaf)) for leaf in theirs)
        expected += theirs.values()
    eps = agreement.precision([expected[0].dtype, torch.get_default_dtype()])
    return seen if agreement.agree(found, expected, eps, loss=0) else None


def _gradients(recording: Recording) -> dict[Tensor, Tensor]:
    pairs = ((recording.leaves[value], each) for value, each in recording.gradients.items())
    return {leaf: gradient for leaf, gradient in pairs if leaf.is_leaf}


def _read_back(recording: Recording, numbers: Iterable[tuple[int, Tensor]]) -> set[int]:
    """The positions of those ``numbers`` that Python needed plain."""
    tape = recording.tape
    part = upstream(tape, [window for window, read in tape.reads.items() if not read.is_flag])
    sources = {each.tensor.data_ptr() for each in part.inputs.values() if not each.part}
    return {i for i, tensor in numbers if tensor.data_ptr() in sources}
