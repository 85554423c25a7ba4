"""The files of a stored run.

run.json       parameters, seed, device, code, artefacts and status; replaced whole whenever it changes
metrics.jsonl  one JSON object per row, appended as it comes; locked for as long as its process lives
figure.png     the latest picture
anything else  the experiment's artefacts

Version 2 added these fields to run.json: labels, param_forms, sources, artifacts, metrics_crc32 and continues.
"""

from typing import Any

Record = dict[str, Any]  # the contents of run.json

FORMAT = "gpu-workbench run"
VERSION = 2

RECORD = "run.json"
METRICS = "metrics.jsonl"
FIGURE = "figure.png"
OWN_FILES = (RECORD, METRICS, FIGURE)
SCRATCH = ".writing"  # where an artefact is made before it takes its place

STATUSES = ("running", "finished", "stopped", "failed", "interrupted")
