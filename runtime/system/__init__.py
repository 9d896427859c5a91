"""The machine: devices, processes, files and the terminal."""
