"""The runtime's C API, and the native functions through which it enters Python."""
