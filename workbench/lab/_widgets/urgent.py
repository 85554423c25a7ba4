"""Answering the browser while a cell is running.

A kernel handles a message only after the cells queued before it. During `panel.wait()` or Run All, Stop would do
nothing, and a reloaded page would wait for its widgets for ever. From version 7, ipykernel receives messages on a
thread of its own, and these few are dealt with there as they pass. On any other kernel they wait their turn.

JupyterLab's `commsOverSubshells` setting does not do this. ipykernel 7.4 routes a click back to the shell that last
updated the widget, which is the busy one, and a reloaded page waits for that shell too.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from workbench.lab import _signals
from workbench.lab._widgets import cells

Message = dict[str, Any]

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

    async def receive(frames: list[Any]) -> None:
        with contextlib.suppress(Exception):  # whatever happens here, the kernel must get its message
            sender, parts = kernel.session.feed_identities(frames, copy=False)
            # With content=False the signature is checked, but the message is not marked as seen.
            message = kernel.session.deserialize(parts, content=False, copy=False)
            message["content"] = kernel.session.unpack(message["content"])
            _notice_click(message)
            if message["content"].get("data", {}).get("method") == "request_states":
                cells.note_new_page()
            if _signals.in_background and (cell := cells.running_request()) and _restores_a_page(message):
                await _answer(kernel, sender, message, cell)
                return
        await kernel.shell_channel_thread_main(frames)

    kernel.shell_stream.io_loop.add_callback(kernel.shell_stream.on_recv, receive, copy=False)


def _notice_click(message: Message) -> None:
    match message["content"]:
        case {"comm_id": comm_id, "data": {"content": {"event": "click"}}} if comm_id in _by_comm_id:
            _by_comm_id[comm_id]._on_arrival()


def _restores_a_page(message: Message) -> bool:
    """Whether this is one of the questions with which a page finds the kernel's widgets. None changes anything."""
    match message["msg_type"], message["content"]:
        case ("kernel_info_request" | "comm_info_request", _):
            return True
        case ("comm_open", {"target_name": "jupyter.widget.control"}):
            return True
        case ("comm_msg", {"data": {"method": "request_states"}}):
            return True
    return False


async def _answer(kernel: Any, sender: list[bytes], message: Message, running_cell: Message) -> None:
    def publish(state: str, parent: Message) -> None:
        kernel.session.send(kernel.iopub_socket, "status", {"execution_state": state}, parent=parent)

    publish("busy", message)
    if message["msg_type"] == "comm_msg":  # the usual route would also show the running cell's unfinished figures
        widgets.Widget._handle_control_comm_msg(message)
    elif inspect.isawaitable(reply := kernel.shell_handlers[message["msg_type"]](kernel.shell_stream, sender, message)):
        await reply
    publish("idle", message)
    if cells.running_request() is running_cell:
        publish("busy", running_cell)
