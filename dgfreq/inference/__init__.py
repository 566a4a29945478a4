"""Using a trained model: opening it, scoring it on new images, and exporting it."""
