"""The lowest layer: geometry, devices, text files, output files and stored formats."""
