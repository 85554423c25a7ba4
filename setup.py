"""Copies notebooks/ into the built package, for `workbench lab` to hand out. All else is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithNotebooks(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        target = Path(self.build_lib, "workbench", "notebooks")
        shutil.rmtree(target, ignore_errors=True)  # an earlier build may hold notebooks that have since been renamed
        target.mkdir(parents=True)
        for notebook in Path("notebooks").glob("*.ipynb"):
            shutil.copyfile(notebook, target / notebook.name)


setup(cmdclass={"build_py": BuildWithNotebooks})
