"""The launcher's work on a run folder: locking it, checking a resume, and recording the run."""
