"""A button that answers while a cell is running.

A kernel handles a click only after the cells queued before it, so Stop would do nothing during `panel.wait()` or Run
All. From version 7, ipykernel receives messages on a thread of its own, and the click is noticed there as it passes.
On any other kernel this is an ordinary button.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

_by_comm_id: "weakref.WeakValueDictionary[str, UrgentButton]" = weakref.WeakValueDictionary()


class UrgentButton(widgets.Button):
    """Calls `action` once for each click. It must be quick, and safe on any thread."""

    def __init__(self, action: Callable[[], None], **options: Any) -> None:
        super().__init__(**options)
        self._action = action
        self._answered_early: list[None] = []
        self.on_click(self._on_click)
        if self.comm is not None:
            _by_comm_id[self.comm.comm_id] = self
        _listen()

    def _on_arrival(self) -> None:
        self._answered_early.append(None)
        self._action()

    def _on_click(self, button: object) -> None:
        if self._answered_early:  # by now a later cell may have started a run that this click was not meant for
            self._answered_early.pop()
        else:
            self._action()


@functools.cache
def _listen() -> None:
    kernel: Any = getattr(get_ipython(), "kernel", None)
    if not (getattr(kernel, "shell_channel_thread", None) and hasattr(kernel, "shell_channel_thread_main")):
        return

    def receive(frames: list[Any]) -> Any:
        with contextlib.suppress(Exception):  # whatever happens here, the kernel must get its message
            _notice(kernel.session, frames)
        return kernel.shell_channel_thread_main(frames)

    kernel.shell_stream.io_loop.add_callback(kernel.shell_stream.on_recv, receive, copy=False)


def _notice(session: Any, frames: list[Any]) -> None:
    # With content=False the signature is checked, but the message is not marked as seen.
    message = session.deserialize(session.feed_identities(frames, copy=False)[1], content=False, copy=False)
    if message["header"]["msg_type"] == "comm_msg":
        content = session.unpack(message["content"])
        button = _by_comm_id.get(content["comm_id"])
        if button and content["data"].get("content") == {"event": "click"}:
            button._on_arrival()
