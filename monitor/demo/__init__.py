"""The byte-level GPT that the demo, the tests and the benchmarks train."""
