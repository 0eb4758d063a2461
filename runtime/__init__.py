"""What every other package uses: processes, devices, compilation, atomic files, settings and errors."""
