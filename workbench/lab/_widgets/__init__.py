"""The panel and the browser of stored runs, with their controls, styles and background jobs."""
