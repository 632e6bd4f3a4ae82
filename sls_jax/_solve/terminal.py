"""What a person sees and does during a run: the progress bar, and Ctrl-C."""

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from sls_jax._solve.record import Run

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")  # a notebook then gets a text bar
    from tqdm.auto import tqdm

_DELAY = 2  # seconds, so that a quick fit prints nothing


@contextlib.contextmanager
def progress_bar(
    progress: bool | None, size: int | None, max_passes: float | None, max_samples: float | None
) -> Iterator[Callable[[Run], None]]:
    if not (_is_watched() if progress is None else progress) or jax.process_index() > 0:
        yield lambda _: None
        return
    budgets = [max_passes, max_samples and max_samples / (size or 1)]
    total = min((budget for budget in budgets if budget and budget < np.inf), default=None)
    unit = " passes" if size else " samples"
    with tqdm(total=total, unit=unit, unit_scale=True, delay=0 if progress else _DELAY) as bar:

        def show(run: Run) -> None:
            value = float(np.asarray(run.progress.iterate.value))
            bar.set_postfix_str(f"loss {value:.6g}", refresh=False)
            bar.update(run.samples / (size or 1) - bar.n)

        yield show


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook. In a log, a bar is a heap of carriage returns."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def ctrl_c() -> Iterator[list[int]]:
    """Note the first Ctrl-C, so that the block in hand can finish. A second one ends it at once."""
    pressed: list[int] = []

    def note(number: int, _: Any) -> None:
        pressed.append(number)
        if len(pressed) > 1:
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    ours = in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    except (KeyboardInterrupt, Exception) as error:
        # Inside a callback, as when a memory map is read, JAX turns the interrupt into an error.
        if len(pressed) < 2 and not isinstance(error, KeyboardInterrupt):
            raise
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
