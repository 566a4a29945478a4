"""The diagnostics, each with its measurement, figure, caption and summary."""
