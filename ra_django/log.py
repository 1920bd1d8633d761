"""Deduplicated logging: one record for each distinct failure, however many requests meet it."""

import logging
from time import monotonic

logger = logging.getLogger("ra_django")

# A failure that persists is logged again after this many seconds.
REPEAT_INTERVAL = 3600

# When each message was last logged, by category.
active_failures: dict[str, dict[str, float]] = {}


def log_failure(category: str, message: str, error: BaseException | None = None) -> None:
    """Log a warning, unless the same one was logged within REPEAT_INTERVAL.

    `category` becomes the record's public `trouble` attribute. `message` is kept in memory, so it
    must not contain text that a client chose.
    """
    now = monotonic()
    logged_at = active_failures.setdefault(category, {})
    if now - logged_at.get(message, -REPEAT_INTERVAL) < REPEAT_INTERVAL:
        return
    logged_at[message] = now
    logger.warning(
        "%s%s",
        message,
        f" ({type(error).__name__}: {error})" if error else "",
        extra={"trouble": category, "recovered": False},
        exc_info=error if category == "internal" else None,
    )


def log_recovery(category: str, message: str) -> None:
    """Log `message` if a failure of `category` is active, and clear that failure."""
    if active_failures.pop(category, None):
        logger.info("%s", message, extra={"trouble": category, "recovered": True})
