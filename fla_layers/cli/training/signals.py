"""Hold back SIGTERM, Ctrl-C and a terminal's hang-up until the run has saved."""

import signal
import threading
from contextlib import ExitStack

from fla_layers.cli.training.ranks import Ranks

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]


class StopRequest(ExitStack):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.agreed = 0  # the signal that all processes know of
        self._received = 0
        self._ranks = ranks

    def poll(self) -> bool:
        """Every process must ask at the same step, since a signal may reach only one."""
        self.agreed = self._ranks.largest(self._received)
        return bool(self.agreed)

    def listen(self) -> None:
        """From now until the `with` block ends."""
        if threading.current_thread() is threading.main_thread():  # the only one that gets signals
            for number in SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, _: object) -> None:
        # A second SIGTERM is no impatience: a scheduler sends one, and torchrun passes on its own.
        if number == signal.SIGINT and self._received:
            raise KeyboardInterrupt
        self._received = number
