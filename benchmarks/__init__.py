"""Speed and memory, as ratios beside msprobe in one run. `make bench` runs them; docs/performance.md has the method."""
