"""What a run is, and the files in which runs and sweeps are stored. Nothing here needs torch."""
