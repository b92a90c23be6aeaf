"""`make bench`: the gate beside its peers, under overload and on cost."""
