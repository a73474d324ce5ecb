"""How a model runs on this hardware: precision, memory, ranks, and the fast routes that are put into it."""
