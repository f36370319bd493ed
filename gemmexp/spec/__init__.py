"""The leaf that the other packages share: cases, recipes, timing policies, messages, and errors for bad input."""
