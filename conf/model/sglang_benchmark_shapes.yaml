# The shapes of SGLang's block-FP8 benchmark, kept so that figures can be compared with it.
# They resemble DeepSeek-V3's, but they are not its layers: those are in deepseek_v3.
name: sglang_benchmark_shapes
layers:
  whole_576x7168: {n: 576, k: 7168, count: null}
  whole_24576x7168: {n: 24576, k: 7168, count: null}
  whole_32768x512: {n: 32768, k: 512, count: null}
  whole_7168x16384: {n: 7168, k: 16384, count: null}
  whole_7168x18432: {n: 7168, k: 18432, count: null}
  column_36864x7168: {n: 36864, k: 7168, count: null, split: n}
  column_24576x7168: {n: 24576, k: 7168, count: null, split: n}
  column_32768x512: {n: 32768, k: 512, count: null, split: n}
  column_24576x1536: {n: 24576, k: 1536, count: null, split: n}
  column_4096x7168: {n: 4096, k: 7168, count: null, split: n}
  row_7168x18432: {n: 7168, k: 18432, count: null, split: k}
  row_7168x16384: {n: 7168, k: 16384, count: null, split: k}
  row_7168x2048: {n: 7168, k: 2048, count: null, split: k}
