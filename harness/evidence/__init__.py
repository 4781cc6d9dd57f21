"""What a run is asked to do, and what its ranks report. Ranks write these records; checks read them."""
