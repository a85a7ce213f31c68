"""The progress bar of a fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyro_devguide.fitting.loop.run import Run


@contextmanager
def progress_bar(
    shown: bool | None, first: int, total: int | None
) -> Iterator[Callable[[Run], None]]:
    """Give a callback that draws a bar on standard error: by default, only on a terminal."""
    from tqdm import tqdm

    hidden = None if shown is None else not shown
    with tqdm(desc="fit", unit=" steps", initial=first, total=total, disable=hidden) as bar:

        def update(run: Run) -> None:
            if bar.disable:
                return
            if (chains := run.chains) is not None:
                stage = "tuning" if chains.plan.windows else f"{chains.count} draws a chain"
                if bar.unit != " transitions":
                    bar.unit, bar.total = " transitions", None
                    bar.reset()
                    bar.set_description("sample")
                bar.set_postfix_str(stage, refresh=False)
                bar.update(chains.plan.transitions - bar.n)
            else:
                bar.set_postfix_str(f"loss {run.checked_loss:.6g}", refresh=False)
                bar.update(run.step - bar.n)

        yield update
