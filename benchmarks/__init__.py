"""Speed, scale and the fault soak. `make bench` runs them; docs/figures.md has the results."""
