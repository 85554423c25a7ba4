"""The executors behind `launch.capture`, which record work and refuse what a replay would skip."""
