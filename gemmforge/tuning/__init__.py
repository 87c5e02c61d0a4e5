"""`gemmforge tune`: checks and times the planner's best candidates on a device, and keeps the winners."""
