"""Random batched image operations, with parameters drawn for each image."""
