"""A cost model of compiled GPU programs, which needs no GPU."""
