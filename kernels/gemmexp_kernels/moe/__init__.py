"""The whole mixture-of-experts layer: routing, both projections, the activation and the combine."""
