# The mixtures of experts in MegaBlocks' benchmark: n is an expert's width, k the hidden size, m the tokens. Not a model.
name: megablocks_shapes
experts: 64
top_k: 1
layers:
  hidden_512: {n: 2048, k: 512, m: 65536, count: null}
  hidden_768: {n: 3072, k: 768, m: 32768, count: null}
  hidden_1024: {n: 4096, k: 1024, m: 8192, count: null}
  hidden_4096: {n: 16384, k: 4096, m: 8192, experts: 4, count: null}
