"""The progress bar of a fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyro_devguide import progress
from pyro_devguide.fitting.loop.run import Run


@contextmanager
def progress_bar(
    shown: bool | None, first: int, total: int | None
) -> Iterator[Callable[[Run], None]]:
    """Give a callback that draws the bar."""
    with progress.bar(shown, "fit", " steps", initial=first, total=total) as bar:

        def update(run: Run) -> None:
            if bar.disable:
                return
            if (chains := run.chains) is not None:
                stage = "tuning" if chains.tuning.windows else f"{chains.count} draws a chain"
                if bar.unit != " transitions":
                    bar.unit, bar.total = " transitions", None
                    bar.reset()
                    bar.set_description("sample")
                bar.set_postfix_str(stage, refresh=False)
                bar.update(chains.transitions - bar.n)
            else:
                bar.set_postfix_str(f"loss {run.checked_loss:.6g}", refresh=False)
                bar.update(run.step - bar.n)

        yield update
