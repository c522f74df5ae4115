"""``job.log``: a logger that shows the role, with or without the program's own logging set-up."""

import logging


class _DefaultHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to standard error, unless the program has a handler that gets the record too."""

    def filter(self, record: logging.LogRecord) -> bool:
        logger = logging.getLogger(record.name)
        is_handled_above = logger.propagate and logger.parent and logger.parent.hasHandlers()
        return not is_handled_above and logger.handlers == [self]


def logger_for(role: str, index: int) -> logging.Logger:
    def show_role(record: logging.LogRecord) -> bool:
        record.msg = f"{role} {index}: {record.msg}"
        return True

    logger = logging.getLogger(f"rolemaker.job.{role}{index}")
    if not logger.filters:  # else an earlier role maker has set it up
        logger.addFilter(show_role)
        logger.addHandler(_DefaultHandler())
        if not logger.parent or not logger.parent.hasHandlers():
            logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    return logger
