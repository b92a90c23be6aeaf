"""The workloads over real sockets, the gate beside its peers. `benchmark.run` is the way in."""
