"""`workbench lab`: the working folder, and JupyterLab's settings for it."""
