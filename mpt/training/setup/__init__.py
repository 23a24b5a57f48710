"""A worker's set-up. `mpt.training.run.set_up` calls its parts in order: load, measure, plan, build."""
