"""Copies the notebooks and the manual into the built package, for `workbench lab`. All else is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HANDED_OUT = {"notebooks": "*.ipynb", "docs": "*.md"}


class BuildWithNotebooks(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        for folder, pattern in HANDED_OUT.items():
            target = Path(self.build_lib, "workbench", folder)
            shutil.rmtree(target, ignore_errors=True)  # an earlier build may hold files that have since been renamed
            target.mkdir(parents=True)
            for file in Path(folder).glob(pattern):
                shutil.copyfile(file, target / file.name)


setup(cmdclass={"build_py": BuildWithNotebooks})
