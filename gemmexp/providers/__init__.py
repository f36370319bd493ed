"""The implementations that can be measured, one module each."""
