"""The machine and the process: files, memory, disk, and torch's global settings."""
