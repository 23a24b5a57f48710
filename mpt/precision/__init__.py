"""Loss scaling, autocast, master weights, and the diagnosis of overflows."""
