"""From result rows to a recipe for each layer of a model."""
