# The kernels alone, with whatever fits of their operands still in L2.
name: warm
cache: warm
