"""From a call's arguments to a checked launch in the form that the driver takes."""
