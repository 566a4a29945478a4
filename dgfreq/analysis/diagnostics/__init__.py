"""A file for each diagnostic: its measurement, figure, caption and summary."""
