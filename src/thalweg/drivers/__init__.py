"""`minimize`: the loop that answers a solver, with budgets, callbacks and stages."""
