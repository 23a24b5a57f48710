"""What the launcher and its workers share: the job, the heartbeat and the exit report. No torch."""
