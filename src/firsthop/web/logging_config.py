"""Server logging: one JSON object per line on stderr, without secrets or subjects."""

import json
import logging
import re
import threading
import traceback
from typing import Any

from cachetools import TTLCache

from firsthop.core.formatting import format_time
from firsthop.core.limits import MINUTE


class JsonLineFormatter(logging.Formatter):
    """Formats a record as JSON. Omits exception messages and third-party arguments, which can quote a
    request.
    """

    def format(self, record: logging.LogRecord) -> str:
        """Return `record` as one line of JSON."""
        is_firsthop_logger = record.name.startswith("firsthop.")
        line: dict[str, object] = {
            "time": format_time(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage()
            if is_firsthop_logger
            else re.split(r"[\n(<'\"]", str(record.msg))[0].strip(),
        }
        if record.exc_info and record.exc_info[0]:
            exception_type, _, trace = record.exc_info
            line["error"] = exception_type.__name__
            line["traceback"] = [f"{f.filename}:{f.lineno} in {f.name}" for f in traceback.extract_tb(trace)]
        return json.dumps(line)


class DuplicateLogFilter(logging.Filter):
    """Passes each distinct message once per minute, so that an outage under load cannot fill the disk."""

    def __init__(self) -> None:
        self._recent_messages: TTLCache[object, bool] = TTLCache(1000, MINUTE)
        self._lock = threading.Lock()

    def filter(self, record: logging.LogRecord) -> bool:
        """Return False if the same message and exception type were logged within the last minute."""
        key = record.getMessage(), record.exc_info and record.exc_info[0]
        with self._lock:
            return key not in self._recent_messages and self._recent_messages.setdefault(key, True)


LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": f"{__name__}.JsonLineFormatter"}},
    "filters": {"repeats": {"()": f"{__name__}.DuplicateLogFilter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json", "filters": ["repeats"]}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"firsthop": {"level": "INFO"}},
}
