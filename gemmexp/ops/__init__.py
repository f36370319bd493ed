"""For each op, the inputs that providers get and the results that they must return."""
