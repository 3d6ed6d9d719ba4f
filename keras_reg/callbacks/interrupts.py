"""Holds Ctrl-C back until a step has ended. Within one, weights cannot safely be assigned."""

import signal
import threading
import traceback
from types import FrameType


class Interrupt:
    """A handler of SIGINT for one `fit`. The second signal interrupts at once."""

    def __init__(self) -> None:
        self.pending = False
        self._fit: object = None

    def listen(self, fit: FrameType) -> None:
        """Takes the place of Python's own handler. A program's handler stays."""
        present = signal.getsignal(signal.SIGINT)
        # Python reuses the address of a frame, so a new `fit` can look like one that failed.
        idle = isinstance(present, Interrupt) and not present.guards(fit.f_back)
        main = threading.current_thread() is threading.main_thread()
        if main and (idle or present is signal.default_int_handler):
            # Not the frame itself, which would keep the model and its data alive.
            self._fit = (id(fit), fit.f_code)
            signal.signal(signal.SIGINT, self)

    def guards(self, frame: FrameType | None) -> bool:
        """Whether a frame lies within the `fit`. One that raises tells no callback."""
        return any((id(f), f.f_code) == self._fit for f, _ in traceback.walk_stack(frame))

    def release(self) -> None:
        """Puts Python's handler back."""
        if signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.pending or not self.guards(frame):
            self.release()
            raise KeyboardInterrupt
        self.pending = True
