"""The error for an optional dependency that is not installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needed(extra: str, module: str) -> Iterator[None]:
    """Around imports: if `module` is missing, say which extra brings it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module:
            raise
        raise ModuleNotFoundError(
            f"This part of sls-jax needs {module}, which is not installed. In your checkout of "
            f'sls-jax, run: pip install ".[{extra}]"',
            name=module,
        ) from None
