"""What the tests and the benchmarks both need: private networks, servers, faults and peers. It is not installed."""
