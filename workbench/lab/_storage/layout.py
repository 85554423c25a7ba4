"""The files of a stored run.

run.json       parameters, seed, device, library versions and status; replaced whole when the run ends
metrics.jsonl  one JSON object a row, appended as it comes; locked for as long as its process lives
figure.png     the latest picture
anything else  the experiment's artefacts
"""

FORMAT = "gpu-workbench run"
VERSION = 1

RECORD = "run.json"
METRICS = "metrics.jsonl"
FIGURE = "figure.png"
OWN_FILES = (RECORD, METRICS, FIGURE)

STATUSES = ("running", "finished", "stopped", "failed", "interrupted")
