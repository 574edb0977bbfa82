"""Ties the lifetime of a `multiprocessing` child to that of its parent."""

import multiprocessing
import os
import threading


def start_parent_watchdog() -> None:
    """Exit this process when its parent exits. A parent that receives SIGKILL cannot stop its children."""

    def exit_after_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()
