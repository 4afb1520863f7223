"""How any op runs: checks, backends, plans, launches, derivatives and packed sequences."""
