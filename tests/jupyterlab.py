"""`workbench lab` on loopback, and a headless Chromium to use it with."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat

PATIENCE_S = 120  # for loaded machines; nothing here is a test of speed

_QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
# JupyterLab would otherwise look for news, updates and extensions on the internet.
_OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@contextlib.contextmanager
def serving(folder, home, python=sys.executable):
    """Yield what the server says of itself: url, token and more. `home` takes its settings and its log."""
    home.mkdir(parents=True, exist_ok=True)
    notices = home / "config/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    notices.parent.mkdir(parents=True, exist_ok=True)
    notices.write_text('{"fetchNews": "false"}')
    places = {f"JUPYTER_{name}_DIR": str(home / name.lower()) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | places
    command = [python, "-m", "workbench", "lab", folder, "--no-browser", "--LabApp.expose_app_in_browser=True"]
    # Jupyter chooses its port some time before it binds it, so servers that start together would all choose 8888.
    with socket.create_server(("127.0.0.1", 0)) as unused:
        command.append(f"--port={unused.getsockname()[1]}")
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen([*command, *_OFFLINE], env=environment, stdout=log, stderr=log, cwd=home)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while not (description := _once_listening(server, home)):
            assert server.poll() is None and time.monotonic() < deadline, (home / "server.log").read_text()
            time.sleep(0.2)
        yield description
    finally:
        server.terminate()
        try:
            server.wait(20)
        except subprocess.TimeoutExpired:
            server.kill()


def _once_listening(server, home):
    """The server's description of itself, or None for now. It announces its address before it listens there."""
    if "is running at" not in (home / "server.log").read_text():
        return None
    with contextlib.suppress(FileNotFoundError, json.JSONDecodeError, ConnectionError):
        description = json.loads((home / "runtime" / f"jpserver-{server.pid}.json").read_text())
        socket.create_connection((description["hostname"], description["port"])).close()
        return description
    return None


@contextlib.contextmanager
def chromium():
    """The system's Chromium, or else the one from `playwright install chromium`."""
    from playwright.sync_api import expect, sync_playwright

    installed = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=installed, args=_QUIET_BROWSER)
        try:
            yield browser
        finally:
            browser.close()


class Notebook:
    """One notebook, open in a page of its own, with its kernel ready."""

    def __init__(self, browser, server, name, cells=None, height=1400):
        self.path = Path(server["root_dir"], name)
        if cells is not None:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            made = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel)
            nbformat.write(made, self.path)
        self.page = browser.new_page(viewport={"width": 1400, "height": height})
        self.page.set_default_timeout(PATIENCE_S * 1000)
        self.address = f"{server['url']}lab/tree/{name}?token={server['token']}"
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(f"{self.address}&reset")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
        )

    def command(self, name):
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)

    def cell(self, index):
        return self.page.locator(f".jp-Notebook .jp-Cell[data-windowed-list-index='{index}']")

    def run(self, index):
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")

    def run_through(self, code):
        """Run the cells up to the first that holds this code."""
        cells = nbformat.read(self.path, as_version=4).cells
        last = next(index for index, cell in enumerate(cells) if cell.cell_type == "code" and code in cell.source)
        self.page.evaluate("index => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = index }", last)
        self.command("notebook:run-all-above")
        self.command("notebook:run-cell")

    def button(self, name):
        return self.page.locator(".jp-Notebook .wb-card button", has_text=name)

    def control(self, name):
        """A panel's control: its label, box and slider."""
        return self.page.locator(".wb-control", has=self.page.get_by_label(name, exact=True))

    def type_into(self, index, code):
        self.cell(index).locator(".cm-content").fill(code)

    def save(self):
        self.page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")

    def reload(self):
        self.page.goto(self.address)

    def restart_kernel(self):
        self.page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def use_dark_theme(self):
        self.page.evaluate(
            "() => window.jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})"
        )
        self.page.wait_for_selector("body[data-jp-theme-light='false']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
