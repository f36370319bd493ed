# The kernels alone, with their operands in DRAM.
name: cold
cache: cold
