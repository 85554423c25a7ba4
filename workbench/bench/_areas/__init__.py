"""One module for each area. Its CASES maps a name to a function that checks, times and yields Results."""
